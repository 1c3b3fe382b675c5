"""ONNX models as graph IR."""
