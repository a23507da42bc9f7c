"""The encoding of raw values as an ONNX graph, built from the recipes that the kinds declare."""
