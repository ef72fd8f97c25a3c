"""That package has ONNX Runtime compiled in, and would run its models there."""

raise ImportError("onnxruntime_genai cannot run on clinfer; `clinfer generate` takes its model folders")
