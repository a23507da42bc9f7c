"""The encoding as an ONNX graph."""
