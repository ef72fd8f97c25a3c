"""Options that several commands share, so that each is spelled and explained once."""

import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from clinfer.plan.options import SessionConfig

Command = Callable[..., None]
Keywords = dict[str, Any]  # of a session

_DECLARED = {declared.name: declared for declared in fields(SessionConfig)}


def _flag(name: str, further_choice: str = "") -> Any:
    declared = _DECLARED[name].metadata["declaration"]
    metavar = "|".join(filter(None, [declared.metavar, *declared.choices, further_choice]))
    text = f"{declared.help} Also {declared.variable}." if declared.variable else declared.help
    return Option(declared.flag, metavar=metavar or None, help=text)


def _parameter(name: str, further_choice: str) -> inspect.Parameter:
    kind: Any
    if isinstance(default := _DECLARED[name].default, bool):
        kind, default = bool, False
    elif isinstance(default, tuple):
        kind, default = list[str] | None, None
    else:
        kind = str | None if default is None else type(default)
    annotation = Annotated[kind, _flag(name, further_choice)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_session_flags(
    without: tuple[str, ...] = (), accepting_all: tuple[str, ...] = (), generates: bool = False
) -> Callable[[Command], Command]:
    """Puts the flags of `SessionConfig` in the place of a command's `keywords`, which gets those given."""
    without += () if generates else ("speculation",)
    names = [name for name, x in _DECLARED.items() if x.metadata["declaration"].flag and name not in without]
    names.sort(key=lambda name: name != "device")
    flags = [_parameter(name, "all" if name in accepting_all else "") for name in names]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_keywords(**arguments: Any) -> None:
            keywords = {}
            for flag in flags:
                if (value := arguments.pop(flag.name)) not in (flag.default, []):
                    keywords[flag.name] = not _DECLARED[flag.name].default if value is True else value
            command(**arguments, keywords=keywords)

        own = inspect.signature(command).parameters.values()
        parameters = [x for given in own for x in (flags if given.name == "keywords" else [given])]
        with_keywords.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_keywords.__annotations__ = {x.name: x.annotation for x in parameters}
        return with_keywords

    return decorate


def model_file(given: str) -> str:
    """A folder stands for the model in it, and a name on the hub for its file in the hub's cache."""
    if given.startswith("hf:"):
        from clinfer.files.hub import fetch_model

        return str(fetch_model(given))
    if not os.path.isdir(given):
        return given
    from clinfer.engine.builtin import NAMES
    from clinfer.files.model_folder import find_model

    return given if given in NAMES else str(find_model(Path(given)))


def folder(given: str) -> Path:
    """The parser of a FOLDER argument. A `Path` would drop the ./ that keeps ./hf:name from the hub."""
    if not given.startswith("hf:"):
        return Path(given)
    from clinfer.files.hub import local_path

    return local_path(given)


Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        callback=model_file,
        help="An ONNX file, its folder, hf:OWNER/NAME, or a built-in model's name.",
    ),
]
Inputs = Annotated[
    list[Path] | None, Argument(metavar="INPUT", help="Input files, in the order of the model's inputs.")
]
NamedInputs = Annotated[
    list[str] | None,
    Option("-i", "--input", metavar="NAME=FILE", help="An input by name: a file, or a list as [[1,2]]."),
]
Device = Annotated[str | None, _flag("device")]
CacheDir = Annotated[Path | None, _flag("cache_dir")]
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
