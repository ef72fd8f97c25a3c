"""The Python interface: a thin face in ONNX Runtime's image."""
