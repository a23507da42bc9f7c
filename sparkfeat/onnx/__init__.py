"""The encoding of raw columns as an ONNX graph, for `Predictor.export_onnx`.

Each fitted feature describes its encoding as a recipe. `encode.py` turns the recipes into nodes, with `keys.py` for
look-ups and hashes and `times.py` for times. `inputs.py` declares the graph's inputs, and `builder.py` writes nodes.
"""
