"""Programs as their users write them, for ONNX Runtime. Each reads INPUTS and writes ANSWERS, both JSON."""
