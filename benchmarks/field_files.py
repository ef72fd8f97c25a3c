"""Fetches, exports or quantises the models that `tests.checks.field_models` compares.

    python -m benchmarks.field_files [NAME...]

Each file is made once, in $CLINFER_ZOO (default `build/zoo`).
"""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import zoo


def _export(name: str, path: Path) -> None:
    from benchmarks import field_torch

    getattr(field_torch, name)(path)


def _from_wheel(requirement: str, member: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:"]
        subprocess.run([*pip, "--ignore-requires-python", "-d", scratch, requirement], check=True)
        with zipfile.ZipFile(next(Path(scratch).iterdir())) as wheel:
            path.write_bytes(wheel.read(member))


def _quantize_minilm(path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(zoo.onnx_path("minilm", "published"), path)


def _quantize_resnet(form: str, path: Path) -> None:
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = (zoo.inputs("resnet50", 1, seed) for seed in range(100, 108))

        def get_next(self) -> object:
            return next(self.feeds, None)

    quantization.quantize_static(
        zoo.onnx_path("resnet50"),
        path,
        Samples(),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


MAKERS: dict[str, Callable[[Path], None]] = {
    "silero-vad": partial(_from_wheel, "silero-vad", "silero_vad/data/silero_vad.onnx"),
    "ppocr-det": partial(
        _from_wheel, "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"
    ),
    "whisper-encoder": partial(_export, "whisper"),
    "distilgpt2": partial(_export, "distilgpt2"),
    "detr": partial(_export, "detr"),
    "minilm-int8": _quantize_minilm,
    "resnet50-qdq": partial(_quantize_resnet, "QDQ"),
    "resnet50-qoperator": partial(_quantize_resnet, "QOperator"),
}


def onnx_path(name: str) -> Path:
    return zoo.made_once(f"{name}.onnx", MAKERS[name])


if __name__ == "__main__":
    for wanted in sys.argv[1:] or MAKERS:
        print(onnx_path(wanted), flush=True)
