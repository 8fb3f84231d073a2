"""Passes that prepare a graph for fusion, and leave it in ONNX Runtime's own operators."""
