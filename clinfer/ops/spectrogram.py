"""The node that the engine puts before Whisper's encoder, so that it takes samples."""

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.ir.tensor import Array, Tensor, constant
from clinfer.ops.onnx.movement import padded
from clinfer.ops.registry import operator

# Slaney's scale is linear up to a knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_NEPER = 1000, 15, 27 / np.log(6.4)
_HIGHEST_HERTZ = 8000
_LEAST_POWER, _DECADES = 1e-10, 8


def _mel_filters(bins: int, bands: int, rate: int) -> Array:
    """[bins, bands]: triangles of equal area."""
    mels = np.linspace(0, _KNEE_MELS + _MELS_PER_NEPER * np.log(_HIGHEST_HERTZ / _KNEE_HERTZ), bands + 2)
    corners = _KNEE_HERTZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_NEPER)
    )
    hertz = np.linspace(0, rate // 2, bins)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    heights = np.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak))
    return np.asarray(np.maximum(heights, 0) * 2 / (right - left), np.float32)


def _windowed_waves(length: int, bins: int) -> Array:
    """[length, cosines and then sines], under a Hann window."""
    turns = np.arange(length) / length
    angles = 2 * np.pi * np.outer(turns, np.arange(bins))
    window = np.sin(np.pi * turns[:, None]) ** 2
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * window, np.float32)


@operator("LogMel", domain=ENGINE_DOMAIN)
def log_mel(
    g: Builder, samples: Tensor, *, rate: int, length: int, hop: int, bands: int, dtype: str
) -> Tensor:
    """[1, bands, frames], for frames of `length` samples that are centred on every `hop`th."""
    count, bins = samples.size // hop, length // 2 + 1
    mirrored = padded(g, samples, {0: (length // 2, length // 2)}, "reflect")
    frames = Tensor(mirrored.value, (count, length), (hop, 1))
    name = f"spectrogram:{rate},{length},{bands}"
    parts = g.matmul(frames, constant(_windowed_waves(length, bins), label=f"{name} waves"))
    power = g.map(lambda a, b: a * a + b * b, parts.slice(1, 0, bins), parts.slice(1, bins, bins))
    mel = g.matmul(power, constant(_mel_filters(bins, bands, rate), label=f"{name} filters"))
    decades = g.map(lambda v: ex.call("log", ex.maximum(v, _LEAST_POWER)) * (1 / np.log(10)), mel)
    loudest = g.reduce("max", decades, [0, 1])
    scaled = g.map(lambda v, top: ex.cast(ex.maximum(v, top - _DECADES) * 0.25 + 1, dtype), decades, loudest)
    return scaled.move_axis(1, 0).viewed((1, bands, count))
