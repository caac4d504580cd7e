"""Reading a manifest: its table, times and language labels."""
