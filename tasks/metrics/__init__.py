"""Metrics of clip scores, and their intervals."""
