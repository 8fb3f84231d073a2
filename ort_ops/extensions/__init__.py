"""The extensions route: the operators as onnxruntime-extensions Python ops."""
