"""Score fusion and calibration of finished runs."""
