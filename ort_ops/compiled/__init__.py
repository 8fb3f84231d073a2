"""Compiled models: a folder whose library runs our kernels in any ONNX Runtime, with no Python."""
