"""Python-written GPU operators for ONNX Runtime."""
