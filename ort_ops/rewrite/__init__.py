"""Rewrites ONNX models to use the custom domain, and back.

As an attribute of the package, `ort_ops.rewrite` is the function. Reach these modules by `from` imports.
"""
