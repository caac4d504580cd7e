"""The trainable part of a system, and the one loop that trains it."""
