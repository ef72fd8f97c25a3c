"""Finds the pauses in a stretch of sound. Places are counted in ticks, the steps of Whisper's timestamps."""

import numpy as np

from clinfer.ir.tensor import Array

_SILENCE = 1e-9  # of the mean square: -90 dB, the last bit of a 16-bit sample
_SMOOTHING = 5  # ticks
_ABOVE_FLOOR, _BELOW_PEAK = 3.0, 1e-4  # factors of the power, between the background and a sound
_PAUSE = 15  # ticks
_PULL = 0.3  # decibels that a pause may be louder for each tick that it lies nearer


def _mean_around(powers: Array, width: int) -> Array:
    edged = np.pad(powers, width // 2, "edge")
    return np.convolve(edged, np.full(width, 1 / width), "valid")


class Loudness:
    def __init__(self, samples: Array, tick: int) -> None:
        ticks = np.pad(samples, (0, -len(samples) % tick), "edge").reshape(-1, tick)
        slopes = np.diff(ticks)  # which hum and rumble hardly change
        self.is_audible: Array = ticks.var(axis=1) > _SILENCE
        self._powers = np.einsum("ij,ij->i", slopes, slopes).astype(np.float64) + _SILENCE
        smooth = _mean_around(self._powers, _SMOOTHING)
        floor = np.sort(smooth)[len(smooth) // 20]
        self._background = max(floor * _ABOVE_FLOOR, smooth.max() * _BELOW_PEAK)
        self.is_sounding: Array = smooth > self._background  # unlike a steady noise

    def pause_near(self, place: int, first: int, last: int, pull: float = _PULL) -> int:
        """The quietest place from `first` to `last`; or of several that are about as quiet, the nearest."""
        places = np.arange(max(first, 0), min(last, len(self._powers) - 1) + 1)
        levels = np.maximum(_mean_around(self._powers, _PAUSE)[places], self._background)
        return int(places[np.argmin(10 * np.log10(levels) + pull * abs(places - place))])
