"""Turns an output into something to look at: a picture, a depth map or a coloured class mask."""

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image, PngImagePlugin

from clinfer.dtypes import is_float
from clinfer.engine.feeds import shape_text
from clinfer.errors import InputError
from clinfer.files.adapt import PICTURE_CHANNELS, wants_channels_last
from clinfer.files.preprocessing import Preprocessing
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array
from clinfer.limits import PICTURE_PIXELS

STAMP_KEY = "clinfer"
_OVERSHOOT, _MOST_OUTSIDE = 0.05, 0.01  # a picture's values pass black and white only by so much, so often
# Neighbouring classes are a golden angle apart in hue. Class 0, usually the background, is black.
_PALETTE = np.array(
    [
        (0, 0, 0),
        *(colorsys.hsv_to_rgb(n * 0.381966 % 1, 0.9 - n % 2 * 0.3, 255 - n % 3 * 45) for n in range(255)),
    ],
    np.uint8,
)


@dataclass(frozen=True)
class Drawing:
    picture: Image.Image
    reading: str  # the same for every file of a job
    detail: str = ""

    def write(self, file: IO[bytes], suffix: str, stamp: bytes = b"") -> None:
        if suffix.lower() == ".png":
            texts = PngImagePlugin.PngInfo()
            if stamp:
                texts.add_text(STAMP_KEY, stamp.decode())
            self.picture.save(file, "PNG", pnginfo=texts)
        elif self.picture.mode == "RGBA":
            raise InputError("a JPEG cannot hold the output's four channels; use .png")
        else:
            self.picture.convert("RGB" if self.picture.mode == "P" else self.picture.mode).save(
                file, "JPEG", quality=95
            )


def _planes(array: Array, prefers_last: bool) -> Array | None:
    """As [channel, height, width], if it is one map."""
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim == 3:
        is_first, is_last = (array.shape[axis] in PICTURE_CHANNELS for axis in (0, 2))
        array = np.moveaxis(array, 2, 0) if (prefers_last if is_first == is_last else is_last) else array
    array = array[None] if array.ndim == 2 else array
    is_map = array.ndim == 3 and array.size and min(array.shape[1:]) > 1
    return array if is_map and (array.dtype.kind in "biu" or is_float(array.dtype)) else None


def _from_unit(planes: Array) -> Image.Image:
    pixels = np.rint(np.nan_to_num(planes).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, 2))


def _unit_values(planes: Array, steps: Preprocessing) -> Array:
    """Undoes what is done to a picture that is read, so that white is 1."""
    planes = planes[[2, 1, 0, 3][: len(planes)]] if steps.bgr and len(planes) > 1 else planes
    if not is_float(planes.dtype):
        return planes / 255
    if not {len(steps.mean), len(steps.std)} <= {1, len(planes)}:
        return planes.astype(np.float64)
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (steps.mean, steps.std))
    return np.asarray((planes.astype(np.float64) * std + mean) / steps.scale)


def _share_outside(values: Array) -> float:
    return float(np.mean(~(np.abs(values - 0.5) <= 0.5 + _OVERSHOOT)))


def _picture(planes: Array, steps: Preprocessing) -> Drawing:
    if len(planes) not in PICTURE_CHANNELS:
        raise InputError(f"a picture has 1, 3 or 4 channels, and the output has {len(planes)}")
    values, is_plain = _unit_values(planes, steps), (steps.mean, steps.std) == ((0,), (1,))
    white = f"{steps.scale:g}" if is_float(planes.dtype) else "255"
    kind = "grey" if len(planes) == 1 else "BGR" if steps.bgr else "RGB"
    reading = f"a picture, {kind} from 0 to {white}" + (
        "" if is_plain else ", after undoing --mean and --std"
    )
    clipped = f"{(share := _share_outside(values)):.0%} of its values were clipped, so try --scale or --draw"
    return Drawing(_from_unit(values), reading, clipped * (share > _MOST_OUTSIDE))


def _depth(planes: Array, _: Preprocessing) -> Drawing:
    if len(planes) != 1:
        raise InputError(f"a depth map has one channel, and the output has {len(planes)}")
    values = planes.astype(np.float64)
    if not (finite := values[np.isfinite(values)]).size:
        raise InputError("the output has no finite value to draw")
    low, high = finite.min(), finite.max()
    reading = "a depth map, from black for its least value to white for its greatest"
    return Drawing(
        _from_unit((values - low) / (high - low or 1)), reading, f"those are {low:.4g} and {high:.4g}"
    )


def _mask(planes: Array, _: Preprocessing) -> Drawing:
    if len(planes) > 1:
        classes, source = planes.argmax(0), f"the highest of its {len(planes)} channels"
    elif is_float(planes.dtype):
        level = 0.5 if planes.min() >= 0 and planes.max() <= 1 else 0
        classes, source = planes[0] > level, f"whether it is above {level}"
    else:
        classes, source = planes[0], "each number"
    classes = classes.astype(np.int64)
    picture = Image.fromarray(np.where(classes > 0, (classes - 1) % 255 + 1, 0).astype(np.uint8))
    picture.putpalette(_PALETTE.tobytes())
    found = np.unique(classes).tolist()
    detail = f"it has the classes {', '.join(map(str, found[:12]))}{', ...' * (len(found) > 12)}"
    return Drawing(picture, f"a class mask, with a colour for {source}, and black for class 0", detail)


def _guess(planes: Array, steps: Preprocessing) -> str:
    if len(planes) not in PICTURE_CHANNELS:
        return "mask"
    if len(planes) > 1 or planes.dtype == np.uint8:
        return "picture"
    if not is_float(planes.dtype):
        return "mask"
    return "picture" if _share_outside(_unit_values(planes, steps)) <= _MOST_OUTSIDE else "depth"


def draw(arrays: Mapping[str, Array], kind: str, steps: Preprocessing, inputs: Sequence[Port]) -> Drawing:
    """The first output that is one map. Where the channels could lie at either end, the inputs decide."""
    for name, array in arrays.items():
        if (planes := _planes(array, any(map(wants_channels_last, inputs)))) is not None:
            PICTURE_PIXELS.check(planes[0].size, f"drawing output {name!r}", InputError)
            painter = {"picture": _picture, "depth": _depth, "mask": _mask}[
                _guess(planes, steps) if kind == "auto" else kind
            ]
            drawing = painter(planes, steps)
            gaps = int(np.count_nonzero(np.isnan(planes))) if is_float(planes.dtype) else 0
            detail = "; ".join(filter(None, [drawing.detail, f"{gaps} values are NaN" if gaps else ""]))
            return Drawing(drawing.picture, f"output {name!r} is drawn as {drawing.reading}", detail)
    shapes = ", ".join(shape_text(array.shape) for array in list(arrays.values())[:4])
    raise InputError(f"no output is one picture or map: the shapes are {shapes}; save them as .npz")
