"""A finished CTC run, for use from Python."""
