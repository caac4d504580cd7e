"""The config keys, and the way from what a user types to a checked `Config`."""
