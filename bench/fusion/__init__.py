"""Score fusion and calibration. They start from finished runs and need no torch."""
