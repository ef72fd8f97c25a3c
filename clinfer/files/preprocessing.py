"""How a picture or a sound becomes a tensor, as the flags state it."""

import math
import re
from dataclasses import dataclass

from clinfer.errors import ClinferError

PICTURE_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
PICTURE_SUFFIXES = tuple(suffix for suffixes in PICTURE_FORMATS.values() for suffix in suffixes)
SOUND_SUFFIXES = (
    ".wav",
    ".wave",
    ".flac",
    ".ogg",
    ".oga",
    ".opus",
    ".mp3",
    ".aif",
    ".aiff",
    ".aifc",
    ".au",
    ".caf",
)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """A value is (pixel / 255 * scale - mean) / std. `mean` and `std` are in RGB order."""

    imagenet: bool = False  # sizes left open follow ImageNet's: resize to 256, crop to 224, or in proportion
    resize: tuple[int, ...] = ()  # the shorter side, or height and width
    crop: tuple[int, ...] = ()  # height and width
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    sample_rate: int = 0  # 0 keeps the file's

    @property
    def concerns_pictures(self) -> bool:
        return self != Preprocessing(sample_rate=self.sample_rate)


def _sizes(flag: str, text: str | None) -> tuple[int, ...]:
    if text is None:
        return ()
    if not re.fullmatch(r"[1-9]\d{0,8}([xX×][1-9]\d{0,8})?", text.strip()):
        raise ClinferError(f"{flag} takes a size such as 224, or height and width as 240x320, not {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _numbers(flag: str, text: str | None, default: tuple[float, ...]) -> tuple[float, ...]:
    if text is None:
        return default
    try:
        numbers = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3, 4) or not all(map(math.isfinite, numbers)):
        raise ClinferError(f"{flag} takes one number, or one for each channel as 0.5,0.4,0.3, not {text!r}")
    return numbers


def parse_preprocessing(
    preset: str | None = None,
    resize: str | None = None,
    crop: str | None = None,
    scale: float = 1.0,
    mean: str | None = None,
    std: str | None = None,
    channel_order: str = "rgb",
    sample_rate: int | None = None,
) -> Preprocessing:
    """A flag overrides its part of the preset."""
    if preset is not None and preset.lower() != "imagenet":
        raise ClinferError(f"--preset must be imagenet, not {preset!r}")
    if channel_order.lower() not in ("rgb", "bgr"):
        raise ClinferError(f"--channel-order must be rgb or bgr, not {channel_order!r}")
    if not 0 < scale < math.inf:
        raise ClinferError(f"--scale must be above zero, not {scale}")
    means = _numbers("--mean", mean, tuple(scale * m for m in _IMAGENET_MEAN) if preset else (0.0,))
    spreads = _numbers("--std", std, tuple(scale * s for s in _IMAGENET_STD) if preset else (1.0,))
    if 0 in spreads:
        raise ClinferError("--std must not be zero")
    cropped = (_sizes("--crop", crop) * 2)[:2]
    bgr = channel_order.lower() == "bgr"
    return Preprocessing(
        bool(preset), _sizes("--resize", resize), cropped, scale, means, spreads, bgr, sample_rate or 0
    )
