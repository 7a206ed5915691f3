"""From an ONNX file to a Model. Its modules need the `onnx` extra."""
