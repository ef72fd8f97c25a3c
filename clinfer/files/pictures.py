"""Decodes a picture into the tensor that a model's input takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from clinfer.engine.feeds import shape_text
from clinfer.errors import InputError
from clinfer.files.adapt import PICTURE_CHANNELS, wants_channels_last
from clinfer.files.arrays import Array
from clinfer.files.picture_formats import UNKNOWN_RANGE, decode_picture, open_picture
from clinfer.files.preprocessing import Preprocessing
from clinfer.ir.graph import Port
from clinfer.limits import PICTURE_PIXELS

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_IMAGENET_CROP, _IMAGENET_MARGIN = 224, 256 / 224


@dataclass(frozen=True)
class _Target:
    channels: int
    size: tuple[int, ...]  # height and width; empty when the model takes any
    channels_last: bool
    batched: bool


def _target(port: Port) -> _Target:
    shape = (None,) * 4 if port.shape is None else port.shape
    if len(shape) in (3, 4):
        last = wants_channels_last(port)
        channels, *size = (shape[-1], *shape[-3:-1]) if last else shape[-3:]
        # Only an input with a batch axis may leave its channels open; otherwise it is likely no picture.
        count = 3 if len(shape) == 4 and not isinstance(channels, int) else channels
        if isinstance(count, int) and count in PICTURE_CHANNELS:
            fixed = tuple(side for side in size if isinstance(side, int))
            return _Target(count, fixed if len(fixed) == 2 else (), last, len(shape) == 4)
    raise InputError(f"input {port.name!r} has shape {shape_text(port.shape)}, which takes no picture")


def _to_eight_bits(picture: Image.Image, bits: int) -> Image.Image:
    """Pillow's own conversion clips at 255, which would turn nearly everything white."""
    values = np.asarray(picture)
    if picture.mode == "F":
        raise InputError(UNKNOWN_RANGE)
    white = 2**bits - 1
    grey = Image.fromarray(((values.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8))
    if isinstance(clear := picture.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return grey


def _decode(path: Path, mode: str) -> tuple[Image.Image, list[str]]:
    with path.open("rb") as file:
        opened = open_picture(file)
        PICTURE_PIXELS.check(opened.width * opened.height, "decoding it", InputError)
        changes = ["took the first frame"] if getattr(opened, "is_animated", False) else []
        picture, orientation = decode_picture(opened, file)
    if orientation is None:
        changes.append("ignored its EXIF data, which is damaged")
    elif orientation in _UPRIGHT:
        picture = picture.transpose(_UPRIGHT[orientation])
        changes.append("turned upright as its EXIF data says")
    if picture.mode[0] in "IF":
        bits = getattr(opened, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        is_dark = 0 < np.asarray(picture).max() <= 255
        picture = _to_eight_bits(picture, bits)
        warning = ", and it is nearly black: no value is above 255" if is_dark else ""
        changes.append(f"reduced {bits} bits to 8{warning}")
    if picture.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA")).convert(mode)
        changes.append("put on a white background")
    if picture.mode != mode:
        names = {"1": "black and white", "L": "grey", "P": "palette"}
        changes.append(f"converted {names.get(picture.mode, picture.mode)} to {names.get(mode, mode)}")
        picture = (picture.convert("RGB") if picture.mode == "LAB" else picture).convert(mode)
    return picture, changes


def _geometry(steps: Preprocessing, target: _Target) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The resize and the crop, once the model has filled in what the flags leave open."""
    if steps.imagenet:
        crop = steps.crop or target.size or (_IMAGENET_CROP, _IMAGENET_CROP)
        return steps.resize or (round(max(crop) * _IMAGENET_MARGIN),), crop
    if steps.resize or steps.crop:
        return steps.resize, steps.crop or (target.size if len(steps.resize) == 1 else ())
    return target.size, ()


def _fit(picture: Image.Image, resize: tuple[int, ...], crop: tuple[int, ...]) -> Image.Image:
    """Sizes round as torchvision's do, so that published accuracies hold."""
    if resize:
        shorter = min(picture.size)
        size = resize[::-1] if len(resize) == 2 else [resize[0] * side // shorter for side in picture.size]
        PICTURE_PIXELS.check(size[0] * size[1], "resizing it", InputError)
        picture = picture.resize((size[0], size[1]), Image.Resampling.BILINEAR)
    if crop:
        if crop[0] > picture.height or crop[1] > picture.width:
            raise InputError(f"at {picture.height}x{picture.width} it is smaller than the crop; use --resize")
        top, left = round((picture.height - crop[0]) / 2), round((picture.width - crop[1]) / 2)
        picture = picture.crop((left, top, left + crop[1], top + crop[0]))
    return picture


def _normalise(planes: Array, steps: Preprocessing) -> Array:
    if not {len(steps.mean), len(steps.std)} <= {1, len(planes)}:
        raise InputError(f"--mean and --std need one value for each of the model's {len(planes)} channels")
    mean, std = (np.array(values).reshape(-1, 1, 1) for values in (steps.mean, steps.std))
    values = planes.astype(np.float32, order="C")
    values *= (steps.scale / 255 / std).astype(np.float32)
    values -= (mean / std).astype(np.float32)
    return values


def _recipe(steps: Preprocessing, target: _Target, raw: bool) -> list[str]:
    resize, crop = _geometry(steps, target)
    words = []
    if resize:
        words.append(f"resize {'the shorter side ' * (len(resize) == 1)}to {'x'.join(map(str, resize))}")
    if crop:
        words.append(f"crop the centre {crop[0]}x{crop[1]}")
    order = _MODES[target.channels].replace("RGB", "BGR" if steps.bgr else "RGB")
    words.append(f"{'grey' if order == 'L' else order} from 0 to {255 if raw else steps.scale:g}")
    if not raw:
        words += [f"{n} {','.join(f'{v:g}' for v in getattr(steps, n))}" for n in ("mean", "std")]
    return words


def load_picture(path: Path, port: Port, steps: Preprocessing) -> tuple[Array, list[str], list[str]]:
    """The tensor, what this file needed, and the preprocessing in words."""
    target = _target(port)
    dtype = np.dtype(np.float32) if port.dtype is None else port.dtype
    raw = dtype == np.uint8
    if not raw and "float" not in dtype.name:
        raise InputError(f"input {port.name!r} has type {dtype}, which takes no picture")
    if raw and (steps.scale not in (1, 255) or any(steps.mean) or set(steps.std) != {1}):
        raise InputError(f"input {port.name!r} takes bytes, to which --mean, --std and --scale cannot apply")
    picture, changes = _decode(path, _MODES[target.channels])
    pixels = np.atleast_3d(np.asarray(_fit(picture, *_geometry(steps, target))))
    planes = pixels.transpose(2, 0, 1) if raw else _normalise(pixels.transpose(2, 0, 1), steps)
    if steps.bgr and target.channels > 1:
        planes = planes[[2, 1, 0, 3][: target.channels]]
    tensor = np.ascontiguousarray(planes.transpose(1, 2, 0) if target.channels_last else planes, dtype)
    return tensor[None] if target.batched else tensor, changes, _recipe(steps, target, raw)
