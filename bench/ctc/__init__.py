"""Training with CTC: targets, decoding, and a finished run as a recogniser."""
