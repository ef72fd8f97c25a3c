"""Finds the pauses in a stretch of sound. Places are counted in ticks, the steps of Whisper's timestamps."""

import numpy as np

from clinfer.ir.tensor import Array

_SILENCE = 1e-9  # of the mean square: -90 dB, the last bit of a 16-bit sample
_SMOOTHING = 5  # ticks
_ABOVE_FLOOR, _BELOW_PEAK = 3.0, 1e-4  # factors of the power, between the background and a sound


def _mean_around(powers: Array, width: int) -> Array:
    edged = np.pad(powers, width // 2, "symmetric")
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

    def pause_near(self, place: int, first: int, last: int, width: int, pull: float) -> int:
        """The middle of the quietest `width` ticks, from `first` to `last`.

        Each tick of distance from `place` counts as `pull` decibels.
        """
        places = np.arange(first, last + 1).clip(0, len(self._powers) - 1)
        levels = np.maximum(_mean_around(self._powers, width)[places], self._background)
        return int(places[np.argmin(10 * np.log10(levels) + pull * abs(places - place))])
