"""The operators of `com.microsoft`, which ONNX Runtime's tools write."""
