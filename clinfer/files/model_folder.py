"""A model's folder, as optimum, onnxruntime-genai's builder or a hub's snapshot has it."""

import json
import os
from pathlib import Path
from typing import Any

from clinfer.errors import ModelError

_SUBFOLDER = "onnx"


def models_in(folder: Path) -> list[Path]:
    found = (path for place in (folder, folder / _SUBFOLDER) for path in sorted(place.glob("*.onnx")))
    return [path for path in found if not path.name.startswith(".")]


def _how_to_export(folder: Path) -> str:
    from clinfer.loader.exporting import export_advice, weights_format

    kind = weights_format(os.listdir(folder))
    return f", only weights in {kind}: {export_advice(None if kind == 'GGUF' else folder)}" if kind else ""


def find_model(given: Path) -> Path:
    """A file stands for itself. Links are not followed, since the model's other files lie beside the link."""
    if not os.path.isdir(given):
        return given
    config = given / "genai_config.json"
    if name := setting(read_json(config), "model", "decoder", "filename"):
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"{config} names the model {name!r}, which is no file in its folder")
        return given / name
    found = models_in(given)
    if usual := [path for path in found if path.name == "model.onnx"]:
        return usual[0]
    if not found:
        raise ModelError(f"the model {str(given)!r} is a folder with no .onnx file{_how_to_export(given)}")
    if len(found) > 1:
        raise ModelError("\n  ".join([f"{given} holds several models; name one of them:", *map(str, found)]))
    return found[0]


def beside(model: Path, name: str) -> Path:
    """Where the model's file of this name is, or would be: a hub keeps them above the `onnx` folder."""
    near, folder = model.parent / name, Path(os.path.abspath(model)).parent
    return folder.parent / name if folder.name == _SUBFOLDER and not os.path.lexists(near) else near


def read_text(path: Path) -> str | None:
    """None if there is no such file."""
    if not os.path.lexists(path):
        return None
    try:
        if not path.is_file():
            raise ModelError(f"{path} is {'not a regular file' if path.exists() else 'a broken link'}")
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is damaged: it is not UTF-8 text") from None
    if text.startswith("version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer: fetch the file itself with `git lfs pull`")
    return text


def read_json_value(path: Path, default: Any) -> Any:
    text = read_text(path)
    try:
        return default if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not isinstance(content := read_json_value(path, {}), dict):
        raise ModelError(f"{path} is damaged: it holds no JSON object")
    return content


def setting(config: Any, *keys: str) -> Any:
    """The value under these nested keys, or None."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config
