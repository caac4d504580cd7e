"""Using a finished run on new audio."""
