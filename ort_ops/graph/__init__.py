"""ONNX models as data: files, small edits, function bodies and inlining."""
