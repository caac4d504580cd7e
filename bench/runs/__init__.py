"""A run and its folder: what identifies it, whether it is finished, and writing it."""
