"""The two routes by which ONNX Runtime calls the operators, and the array functions."""
