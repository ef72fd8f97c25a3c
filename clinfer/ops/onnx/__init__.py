"""The operators of ONNX's default domain."""
