"""Options that several commands share, so that each is spelled and explained once."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def model_file(given: str) -> str:
    """A folder stands for the model in it."""
    if not os.path.isdir(given):
        return given
    from clinfer.engine.builtin import NAMES
    from clinfer.files.model_folder import find_model

    return given if given in NAMES else str(find_model(Path(given)))


Model = Annotated[
    str,
    Argument(
        metavar="MODEL", callback=model_file, help="An ONNX file, its folder, or a built-in model's name."
    ),
]
Inputs = Annotated[
    list[Path] | None, Argument(metavar="INPUT", help="Input files, in the order of the model's inputs.")
]
NamedInputs = Annotated[
    list[str] | None,
    Option("-i", "--input", metavar="NAME=FILE", help="An input by name: a file, or a list as [[1,2]]."),
]
Device = Annotated[
    str | None, Option(metavar="N|NAME|gpu|cpu", help="Also CLINFER_DEVICE. Default: the best that works.")
]
Mem = Annotated[str, Option(metavar="auto|image|buffer", help="How tensors are stored.")]
Precision = Annotated[str, Option(metavar="fp32|fp16", help="fp16 stores halves and sums in fp32.")]
KeepFp32 = Annotated[
    list[str] | None, Option("--keep-fp32", metavar="NODE_OR_OP", help="Under fp16, leave these in fp32.")
]
Conv = Annotated[str, Option(metavar="auto|direct|im2col", help="One kernel, or im2col followed by GEMM.")]
NoTensorCores = Annotated[bool, Option("--no-tensor-cores", help="Use the portable kernels on NVIDIA too.")]
Power = Annotated[str, Option(metavar="normal|low|high", help="How to wait for the device.")]
CacheDir = Annotated[
    Path | None, Option(metavar="DIR", help="Also CLINFER_CACHE_DIR. Default: the user's cache folder.")
]
NoCache = Annotated[bool, Option("--no-cache", help="Read and write no cache.")]
RequireCache = Annotated[bool, Option("--require-cache", help="Fail instead of compiling.")]
NoHost = Annotated[bool, Option("--no-host", help="Fail instead of computing a node on the host.")]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="NAME=1x3x224x224", help="An input's shape.")]
Dims = Annotated[list[str] | None, Option("--dim", metavar="NAME=SIZE", help="The size of a symbolic axis.")]
DimLists = Annotated[
    list[str] | None,
    Option(
        "--dim",
        metavar="NAME=SIZES",
        help="A symbolic axis: one size, a list as 16,128, or a range as 1:512.",
    ),
]
Texts = Annotated[list[str] | None, Option("--text", metavar="TEXT", help="Repeat it for a batch.")]
TokenizerFile = Annotated[
    Path | None, Option(metavar="FILE", help="Default: tokenizer.json beside the model.")
]
SampleRate = Annotated[int | None, Option(min=1, metavar="HZ", help="Resample a sound to this rate.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object; messages go to standard error.")]


def _picture_option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Pictures")


Preset = Annotated[str | None, _picture_option("imagenet", "Resize, crop, mean and std as for ImageNet.")]
Resize = Annotated[str | None, _picture_option("N|HxW", "The shorter side, or both. Default: the model's.")]
Crop = Annotated[str | None, _picture_option("N|HxW", "Keep this much of the centre.")]
Scale = Annotated[float, _picture_option("X", "The value of white, before --mean and --std.")]
Mean = Annotated[str | None, _picture_option("R,G,B", "Subtract this.")]
Std = Annotated[str | None, _picture_option("R,G,B", "Then divide by this.")]
ChannelOrder = Annotated[str, _picture_option("rgb|bgr", "The order that the model takes.")]
