"""Reads lyrics and their reference word timings."""
