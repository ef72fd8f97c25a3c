"""Finds the pauses in a stretch of sound. Places are counted in ticks, the steps of Whisper's timestamps."""

from collections.abc import Sequence

import numpy as np

from clinfer.ir.tensor import Array

_SILENCE = 1e-9  # of the mean square: -90 dB, the last bit of a 16-bit sample
_SMOOTHING = 5  # ticks
_ABOVE_FLOOR, _BELOW_PEAK = 3.0, 1e-4  # factors of the power, between the background and a sound
_CLEAR = 100  # a factor of the power by which speech stands out plainly


def _mean_around(powers: Array, width: int) -> Array:
    edged = np.pad(powers, width // 2, "symmetric")
    return np.convolve(edged, np.full(width, 1 / width), "valid")


def _powers(ticks: Array) -> Array:
    """Of the slopes, which hum and rumble hardly change."""
    slopes = np.diff(ticks).astype(np.float64)
    return np.asarray(np.einsum("ij,ij->i", slopes, slopes) + _SILENCE)


def _background(powers: Array) -> float:
    """A power that no steady noise reaches."""
    return float(max(np.sort(powers)[len(powers) // 20] * _ABOVE_FLOOR, powers.max() * _BELOW_PEAK))


class Loudness:
    """Each of its flags has an element for each tick."""

    def __init__(self, samples: Array, tick: int) -> None:
        ticks = np.pad(samples, (0, -len(samples) % tick), "edge").reshape(-1, tick)
        self.is_audible: Array = ticks.var(axis=1, dtype=np.float64) > _SILENCE
        self._powers = _powers(ticks)
        # Vowels stand out from a hiss in the lower band alone.
        vowels = _powers(sum((ticks[:, at::4][:, : tick // 4] for at in (1, 2, 3)), ticks[:, :-3:4]))
        whole, lower = (_mean_around(powers, _SMOOTHING) for powers in (self._powers, vowels))
        self._background = _background(whole)
        # A steady noise between stretches of silence is background too.
        noise, low_noise = (
            _background(x[self.is_audible] if self.is_audible.any() else x) for x in (whole, lower)
        )
        self.is_sounding: Array = (whole > noise) | (lower > low_noise)
        self.is_pause: Array = _CLEAR * whole < np.sort(whole)[len(whole) * 9 // 10]  # beyond doubt
        is_clear = whole.max() > _CLEAR * noise
        self.may_be_speech: Array = self.is_sounding if is_clear else self.is_audible

    def pause_near(self, place: int, first: int, last: int, widths: Sequence[int], pull: float) -> int:
        """From `first` to `last`, the middle of the stretches of these widths that are quietest.

        Each tick of distance from `place` counts as `pull` decibels.
        """
        places = np.arange(first, last + 1).clip(0, len(self._powers) - 1)
        means = [_mean_around(self._powers, width)[places] for width in widths]
        levels = 10 * np.log10(np.maximum(means, self._background)).mean(axis=0)
        return int(places[np.argmin(levels + pull * abs(places - place))])
