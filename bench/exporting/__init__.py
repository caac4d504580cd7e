"""A network as one ONNX file, from a wave of any length to its languages' probabilities."""
