"""Lyrics: reading them, their reference timings, and the metrics of the two lyrics tasks."""
