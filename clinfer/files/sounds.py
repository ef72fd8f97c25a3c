"""Decodes a sound file into the samples that a model's input takes."""

import re
from pathlib import Path

import numpy as np
import soundfile  # type: ignore[import-untyped]
import soxr  # type: ignore[import-untyped]

from clinfer.dtypes import is_float
from clinfer.engine.feeds import shape_text
from clinfer.errors import InputError
from clinfer.files.arrays import Array, refuse_impostors
from clinfer.ir.graph import Port
from clinfer.limits import TENSOR_BYTES

# libsndfile reads what there is of a cut file, and says so only in its log.
_CUT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.M)
_CUT_STREAM = re.compile(r"lacks an end-of-stream|without an End-Of-Stream|Junk after the last page", re.I)
_OPEN_LENGTH = 0x7FFF0000  # and above: what a recorder that writes to a pipe puts in the header


def _decode(path: Path) -> tuple[Array, int]:
    """Frames by channels, from -1 to 1, and their rate."""
    with path.open("rb") as file:
        refuse_impostors(file.read(32))
        file.seek(0)
        try:
            with soundfile.SoundFile(file) as sound:
                chunk = _CUT_CHUNK.search(sound.extra_info)
                if _CUT_STREAM.search(sound.extra_info) or (
                    chunk and int(chunk[2]) < int(chunk[1]) < _OPEN_LENGTH
                ):
                    raise InputError("the file is truncated")
                TENSOR_BYTES.check(4 * sound.frames * sound.channels, "decoding it", InputError)
                frames = sound.read(dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"this is no sound of a known kind, or it is damaged ({error.error_string})"
            ) from None
    if len(frames) < sound.frames:
        raise InputError(f"the file is truncated: it has {len(frames)} of its {sound.frames} samples")
    if not len(frames):
        raise InputError("it holds no samples")
    return frames, sound.samplerate


def load_sound(path: Path, port: Port, wanted_rate: int) -> tuple[Array, list[str]]:
    """The tensor, and how it was made. Its axes are [batch, channel, time], as far as the input has them."""
    shape, dtype = (None, None) if port.shape is None else port.shape, port.dtype or np.dtype(np.float32)
    is_interleaved = len(shape) > 1 and shape[-1] in (1, 2)
    channels = shape[-1] if is_interleaved else shape[-2] if len(shape) > 1 else 1
    if not 1 <= len(shape) <= 3 or (isinstance(channels, int) and channels > 2):
        raise InputError(
            f"input {port.name!r} has shape {shape_text(port.shape)}, which takes no samples; "
            "if it takes a spectrogram, compute that and save it as .npy"
        )
    if not is_float(dtype) and dtype != np.int16:
        raise InputError(f"input {port.name!r} has type {dtype}, which takes no sound")
    (frames, rate), words = _decode(path), []
    if frames.shape[1] != (count := 2 if channels == 2 else 1):
        words.append(
            f"mixed {frames.shape[1]} channels into one" if count == 1 else "the same on both channels"
        )
        frames = frames.mean(axis=1, keepdims=True).repeat(count, axis=1)
    if wanted_rate not in (0, rate):
        TENSOR_BYTES.check(frames.nbytes * wanted_rate // rate, "resampling it", InputError)
        frames = soxr.resample(frames, rate, wanted_rate)
        words.append(f"resampled from {rate} to {wanted_rate} Hz")
    else:
        words.append(f"{rate} Hz" + ", which --sample-rate would change" * (not wanted_rate))
    if dtype == np.int16:
        frames = np.rint(frames * 2**15).clip(-(2**15), 2**15 - 1)
    samples = np.ascontiguousarray(frames if is_interleaved else frames.T, dtype)
    return samples[0] if len(shape) == 1 else samples[None] if len(shape) == 3 else samples, words
