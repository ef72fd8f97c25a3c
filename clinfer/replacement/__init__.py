"""ONNX Runtime's Python interface on clinfer, for programs that cannot be changed."""
