"""The reference models: as PyTorch modules, as ONNX files, and inputs for them.

    python -m benchmarks.zoo [--seeded] [--exporter EXPORTER] [NAME...]

Files are exported once into $CLINFER_ZOO (default `build/zoo`). Only exporting needs PyTorch.
`seeded` swaps the trained weights for random ones and needs no network.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

NAMES = ("resnet18", "resnet50", "mobilenetv2", "vit", "minilm")
# torchvision's names. These always have seeded weights, and serve the comparisons of speed.
OTHER_FAMILIES = ("efficientnet_b0", "convnext_tiny", "densenet121", "swin_t", "shufflenet_v2_x1_0")
ALL_NAMES = NAMES + OTHER_FAMILIES
# "opset13" spells LayerNorm and GELU as small operators and keeps the BatchNormalization nodes.
EXPORTERS = ("torchscript", "dynamo", "published", "opset13")
PICTURE_SIDE = 224
TOKENS = 128
VOCABULARY = 30522


def exporters(name: str, seeded: bool = False) -> tuple[str, ...]:
    """The exporters that `onnx_path` accepts for this model."""
    _check_name(name)
    if name == "minilm" and not seeded:
        return ("torchscript", "dynamo", "published")
    if name in OTHER_FAMILIES:
        return ("torchscript",)
    if name in ("resnet18", "vit"):
        return ("torchscript", "dynamo", "opset13")
    return ("torchscript", "dynamo")


def inputs(name: str, batch: int, seed: int = 0) -> dict[str, NDArray[Any]]:
    """Random feeds by input name, in the order that `torch_model(name)` takes them."""
    _check_name(name)
    rng = np.random.default_rng(seed)
    if name == "minilm":
        position = np.arange(TOKENS)
        lengths = rng.integers(TOKENS // 2, TOKENS, (batch, 1))
        return {
            "input_ids": rng.integers(1000, VOCABULARY, (batch, TOKENS), dtype=np.int64),
            "attention_mask": (position < lengths).astype(np.int64),
            "token_type_ids": (position >= lengths // 2).astype(np.int64),
        }
    # Noise at several scales: white noise alone pools to nearly the same output for every sample.
    picture = np.zeros((batch, 3, PICTURE_SIDE, PICTURE_SIDE), np.float32)
    for block in (1, 8, 56, PICTURE_SIDE):
        cells = PICTURE_SIDE // block
        noise = rng.standard_normal((batch, 3, cells, cells), dtype=np.float32)
        picture += 0.5 * noise.repeat(block, axis=2).repeat(block, axis=3)
    return {"input": picture}


def torch_model(name: str, seeded: bool = False) -> Any:
    """An `nn.Module` in eval mode that takes positional tensors and returns one tensor.

    `mobilenetv2` and OTHER_FAMILIES always have seeded weights.
    """
    _check_name(name)
    from benchmarks import zoo_torch

    return zoo_torch.load(name, seeded)


def onnx_path(name: str, exporter: str = "torchscript", seeded: bool = False) -> Path:
    """The model's ONNX file, with a dynamic batch and sequence axis; exported if it is not there yet."""
    if exporter not in exporters(name, seeded):
        raise ValueError(f"{name} has no {exporter!r} file; choose from {', '.join(exporters(name, seeded))}")

    def make(path: Path) -> None:
        if exporter == "published":
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        else:
            from benchmarks import zoo_torch

            zoo_torch.export(name, seeded, exporter, path)

    return made_once(f"{name}-{exporter}{'-seeded' if seeded else ''}.onnx", make)


def made_once(file_name: str, make: Callable[[Path], None]) -> Path:
    """The file in $CLINFER_ZOO. If it is missing, `make` writes it, with any external weights beside it."""
    folder = Path(os.environ.get("CLINFER_ZOO") or Path(__file__).resolve().parent.parent / "build" / "zoo")
    path = folder / file_name
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        make(draft := Path(scratch) / file_name)
        # The model goes last, so that its presence means its external weights are whole too.
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file == draft):
            file.replace(folder / file.name)
    return path


def _check_name(name: str) -> None:
    if name not in ALL_NAMES:
        raise ValueError(f"no model {name!r}; choose from {', '.join(ALL_NAMES)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Export the reference models into $CLINFER_ZOO.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(ALL_NAMES)}")
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--exporter", action="append", choices=EXPORTERS, help="repeatable; default: all")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ALL_NAMES]:
        parser.error(f"no model {unknown[0]!r}; choose from {', '.join(ALL_NAMES)}")
    wanted = [
        (name, exporter)
        for exporter in options.exporter or EXPORTERS
        for name in options.names or ALL_NAMES
        if exporter in exporters(name, options.seeded)
    ]
    if not wanted:
        parser.error("none of these models has a file from that exporter")
    for name, exporter in wanted:
        print(onnx_path(name, exporter, options.seeded), flush=True)


if __name__ == "__main__":
    main()
