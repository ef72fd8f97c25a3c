"""The reference models and a wider pool: as PyTorch modules, as ONNX files, and inputs for them.

    python -m benchmarks.zoo [--seeded] [--exporter EXPORTER] [NAME...]

Files are exported once into $CLINFER_ZOO (default `build/zoo`). Only exporting needs PyTorch.
`seeded` swaps the trained weights for random ones and needs no network.
"""

import argparse
import os
import random
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

NAMES = ("resnet18", "resnet50", "mobilenetv2", "vit", "minilm")
# torchvision's names. These always have seeded weights, and serve the comparisons of speed.
OTHER_FAMILIES = ("efficientnet_b0", "convnext_tiny", "densenet121", "swin_t", "shufflenet_v2_x1_0")
ALL_NAMES = NAMES + OTHER_FAMILIES
# The rest of the pool is seeded too. First each picture model's library, and the side of its pictures.
PICTURE_MODELS = {
    **dict.fromkeys(("mobilenetv2", *OTHER_FAMILIES), ("torchvision", 224)),
    **dict.fromkeys(("alexnet", "vgg11", "squeezenet1_1", "googlenet", "resnet34"), ("torchvision", 224)),
    **dict.fromkeys(("resnext50_32x4d", "regnet_x_800mf", "regnet_y_1_6gf"), ("torchvision", 224)),
    **dict.fromkeys(("mnasnet1_0", "mobilenet_v3_small", "mobilenet_v3_large"), ("torchvision", 224)),
    "efficientnet_v2_s": ("torchvision", 288),
    "inception_v3": ("torchvision", 299),
    **dict.fromkeys(("deit_tiny_patch16_224", "mixer_s16_224", "poolformer_s12"), ("timm", 224)),
    **dict.fromkeys(("pvt_v2_b1", "convnextv2_nano", "vit_small_patch8_224"), ("timm", 224)),
    "vit_small_patch16_384": ("timm", 384),
    "rrdb": ("generative", 64),
}
# BERT's layers, width and heads, and the tokens that it is given.
TEXT_MODELS = {
    "minilm": (6, 384, 12, 128),
    "bert_base_200": (12, 768, 12, 200),
    "bert_small_512": (4, 512, 8, 512),
    "bert_six_384": (6, 768, 12, 384),
    "bert_narrow_1500": (4, 384, 6, 1500),
}
LATENT_SIDES = {"dit": 32, "sd_unet": 64, "sd_decoder": 64}  # an eighth of the picture's
STABLE_DIFFUSION = ("sd_unet", "sd_decoder")  # seconds a run on a CPU
POOL = tuple(dict.fromkeys((*ALL_NAMES, *PICTURE_MODELS, *TEXT_MODELS, *LATENT_SIDES)))
# "opset13" spells LayerNorm and GELU as small operators and keeps the BatchNormalization nodes.
EXPORTERS = ("torchscript", "dynamo", "published", "opset13")
PICTURE_SIDE = 224
VOCABULARY = 30522


def exporters(name: str, seeded: bool = False) -> tuple[str, ...]:
    """The exporters that `onnx_path` accepts for this model."""
    _check_name(name)
    if name == "minilm" and not seeded:
        return ("torchscript", "dynamo", "published")
    if name not in NAMES:
        return ("torchscript",)
    if name in ("resnet18", "vit"):
        return ("torchscript", "dynamo", "opset13")
    return ("torchscript", "dynamo")


def inputs(name: str, batch: int, seed: int = 0) -> dict[str, NDArray[Any]]:
    """Random feeds by input name, in the order that `torch_model(name)` takes them."""
    _check_name(name)
    rng = np.random.default_rng(seed)
    if name in LATENT_SIDES:
        feeds = {
            "sample": rng.standard_normal((batch, 4, *[LATENT_SIDES[name]] * 2), np.float32),
            "timestep": rng.integers(0, 1000, batch),
            "text": rng.standard_normal((batch, 77, 768), np.float32),
        }
        return dict(list(feeds.items())[: {"sd_decoder": 1, "dit": 2, "sd_unet": 3}[name]])
    if name in TEXT_MODELS:
        position = np.arange(tokens := TEXT_MODELS[name][3])
        lengths = rng.integers(tokens // 2, tokens, (batch, 1))
        return {
            "input_ids": rng.integers(1000, VOCABULARY, (batch, tokens), dtype=np.int64),
            "attention_mask": (position < lengths).astype(np.int64),
            "token_type_ids": (position >= lengths // 2).astype(np.int64),
        }
    # Noise at several scales: white noise alone pools to nearly the same output for every sample.
    side = PICTURE_MODELS[name][1] if name in PICTURE_MODELS else PICTURE_SIDE
    picture = np.zeros((batch, 3, side, side), np.float32)
    for block in (1, 8, 56, side):
        cells = -(-side // block)
        noise = rng.standard_normal((batch, 3, cells, cells), dtype=np.float32)
        picture += 0.5 * noise.repeat(block, axis=2).repeat(block, axis=3)[:, :, :side, :side]
    return {"input": picture}


def torch_model(name: str, seeded: bool = False) -> Any:
    """An `nn.Module` in eval mode that takes positional tensors and returns one tensor.

    `mobilenetv2` and all that are not in NAMES always have seeded weights.
    """
    _check_name(name)
    from benchmarks import zoo_torch

    return zoo_torch.load(name, seeded)


def onnx_path(name: str, exporter: str = "torchscript", seeded: bool = False) -> Path:
    """The model's ONNX file, with a dynamic batch and sequence axis; exported if it is not there yet."""
    if exporter not in exporters(name, seeded):
        raise ValueError(f"{name} has no {exporter!r} file; choose from {', '.join(exporters(name, seeded))}")

    seeded |= name not in ALL_NAMES

    def make(path: Path) -> None:
        if exporter == "published":
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        else:
            from benchmarks import zoo_torch

            zoo_torch.export(name, seeded, exporter, path)

    def make_folder(folder: Path) -> None:
        folder.mkdir()
        make(folder / "model.onnx")

    stem = f"{name}-{exporter}{'-seeded' if seeded else ''}"
    if name == "sd_unet":  # over 2 GB, so each weight is a file
        return made_once(stem, make_folder) / "model.onnx"
    return made_once(f"{stem}.onnx", make)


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


def add_choice_of_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="`python -m benchmarks.zoo -h` lists them")
    parser.add_argument("--draw", type=int, default=0, metavar="COUNT", help="add so many from the pool")
    parser.add_argument("--seed", type=int, default=0, help="of the draw")


def chosen_models(options: argparse.Namespace, default: Sequence[str] = ALL_NAMES) -> list[str]:
    """Stable Diffusion is never drawn, so that a seed gives the same models on a CPU and a GPU."""
    others = [name for name in POOL if name not in (*options.names, *STABLE_DIFFUSION)]
    random.Random(options.seed).shuffle(others)
    return [*options.names, *others[: options.draw]] or list(default)


def _check_name(name: str) -> None:
    if name not in POOL:
        raise ValueError(f"no model {name!r}; choose from {', '.join(POOL)}")


def main() -> None:
    listing = f"The pool is {', '.join(POOL)}. The first {len(ALL_NAMES)} are the default."
    parser = argparse.ArgumentParser(description="Export models into $CLINFER_ZOO.", epilog=listing)
    add_choice_of_models(parser)
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--exporter", action="append", choices=EXPORTERS, help="repeatable; default: all")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in POOL]:
        parser.error(f"no model {unknown[0]!r}; choose from {', '.join(POOL)}")
    wanted = [
        (name, exporter)
        for exporter in options.exporter or EXPORTERS
        for name in chosen_models(options)
        if exporter in exporters(name, options.seeded)
    ]
    if not wanted:
        parser.error("none of these models has a file from that exporter")
    for name, exporter in wanted:
        print(onnx_path(name, exporter, options.seeded), flush=True)


if __name__ == "__main__":
    main()
