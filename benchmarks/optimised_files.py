"""MiniLM after each of ONNX Runtime's optimisers and quantisers, for `tests.checks.optimised_models`.

    python -m benchmarks.optimised_files [NAME...]

Each file is made once, in $CLINFER_ZOO (default `build/zoo`).
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from benchmarks import zoo


def _save_session(level: str, source: str, path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(onnx_path(source), options, ["CPUExecutionProvider"])


def _optimise(path: Path, multi_head: bool = False, float16: bool = False) -> None:
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    model = optimizer.optimize_model(str(onnx_path("original")), optimization_options=options)
    if float16:
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(path))


def _quantize_dynamic(source: str, path: Path) -> None:
    from onnxruntime import quantization

    # Its shape inference cannot see through the optimiser's operators.
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(onnx_path(source), path, extra_options=options)


def _quantize_static(form: str, path: Path) -> None:
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = (zoo.inputs("minilm", 1, seed) for seed in range(100, 108))

        def get_next(self) -> object:
            return next(self.feeds, None)

    quantization.quantize_static(
        onnx_path("original"),
        path,
        Samples(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul"],  # a quantised mask would leave only noise to compare
    )


def _quantize_blocks(form: str, path: Path, **settings: Any) -> None:
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # For 4-bit tensors it raises the opset to 21, and leaves the nodes as they were.
    model = onnx.version_converter.convert_version(onnx.load(onnx_path("original")), 21)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, quant_format=QuantFormat[form], **settings)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _quantize_bnb4(kind: str, path: Path) -> None:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(onnx_path("original")), getattr(MatMulBnb4Quantizer, kind), 64)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


MAKERS: dict[str, Callable[[Path], None]] = {
    "basic": partial(_save_session, "BASIC", "original"),
    "extended": partial(_save_session, "EXTENDED", "original"),
    "optimiser": _optimise,
    "multi-head": partial(_optimise, multi_head=True),
    "float16": partial(_optimise, float16=True),
    "dynamic": partial(_quantize_dynamic, "original"),
    "dynamic-extended": partial(_save_session, "EXTENDED", "dynamic"),
    "optimiser-dynamic": partial(_quantize_dynamic, "optimiser"),
    "static-qdq": partial(_quantize_static, "QDQ"),
    "static-qoperator": partial(_quantize_static, "QOperator"),
    "4bit": partial(_quantize_blocks, "QOperator"),
    "4bit-level4": partial(_quantize_blocks, "QOperator", accuracy_level=4),
    "4bit-gather": partial(_quantize_blocks, "QOperator", op_types_to_quantize=("MatMul", "Gather")),
    "4bit-qdq": partial(_quantize_blocks, "QDQ"),
    "bnb4-fp4": partial(_quantize_bnb4, "FP4"),
    "bnb4-nf4": partial(_quantize_bnb4, "NF4"),
}


def onnx_path(name: str) -> Path:
    if name == "original":
        return zoo.onnx_path("minilm", "published")
    return zoo.made_once(f"minilm-ort-{name}.onnx", MAKERS[name])


if __name__ == "__main__":
    for wanted in sys.argv[1:] or MAKERS:
        print(onnx_path(wanted), flush=True)
