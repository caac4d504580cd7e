"""A system maps audio to scores."""
