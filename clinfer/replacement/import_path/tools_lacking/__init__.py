"""What programs need for inference from ONNX Runtime's tools, where those are not installed."""
