"""Decodes a sound file into the samples that a model's input takes."""

from itertools import groupby
from mmap import ACCESS_READ, mmap
from pathlib import Path

import numpy as np
import soundfile  # type: ignore[import-untyped]
import soxr  # type: ignore[import-untyped]

from clinfer.dtypes import is_float
from clinfer.engine.feeds import shape_text
from clinfer.errors import InputError
from clinfer.files.arrays import Array, refuse_impostors
from clinfer.files.containers import streams_in
from clinfer.files.containers.stream import Stream, StreamFile
from clinfer.ir.graph import Port
from clinfer.limits import TENSOR_BYTES


class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or soundfile seeks after a read, which fails where the stream's own numbering is off."""
        return False


def _mapped(path: Path) -> mmap:
    with path.open("rb") as file:
        refuse_impostors(file.read(32))
        return mmap(file.fileno(), 0, access=ACCESS_READ)


def _read(data: mmap, stream: Stream) -> tuple[Array, int]:
    with _Decoder(StreamFile(data, stream)) as sound:
        frames = sound.read(length := stream.samples or sound.frames, "float32", always_2d=True)
    if len(frames) < length:
        raise InputError(f"the file is truncated: it has {len(frames)} of its {length} samples")
    return frames, sound.samplerate


def _decode(path: Path) -> list[tuple[Array, int]]:
    """For each of its streams: frames by channels, from -1 to 1, and their rate."""
    streams, size = [], 0
    try:
        with _mapped(path) as data:
            for stream in streams_in(data):
                with _Decoder(StreamFile(data, stream)) as sound:
                    size += 4 * (stream.samples or sound.frames) * sound.channels
                    streams += [stream] if sound.frames else []
                TENSOR_BYTES.check(size, "decoding it", InputError)
            if not streams:
                raise InputError("it holds no samples")
            return [_read(data, stream) for stream in streams]
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"this is no sound of a known kind, or it is damaged ({error.error_string})"
        ) from None


def was_misread(path: Path) -> bool:
    """Whether libsndfile on its own gives only a part of it."""
    with _mapped(path) as data:
        streams = list(streams_in(data))
    return len(streams) != 1 or streams[0].samples is not None


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _convert(parts: list[tuple[Array, int]], channels: int, wanted_rate: int) -> tuple[Array, list[str]]:
    """The streams as one, at the first one's rate unless another is wanted; and what that took."""
    words = [f"joined {len(parts)} streams"] if len(parts) > 1 else []
    target, pieces = wanted_rate or parts[0][1], []
    size = sum(4 * channels * len(frames) * target // rate for frames, rate in parts)
    TENSOR_BYTES.check(size, "converting it", InputError)
    for (count, rate), alike in groupby(parts, lambda part: (part[0].shape[1], part[1])):
        frames = _joined([frames for frames, _ in alike])
        if count != channels:
            words.append(f"mixed {count} channels into one" if channels == 1 else "the same on both channels")
            frames = frames.mean(axis=1, keepdims=True).repeat(channels, axis=1)
        if rate != target:
            frames = soxr.resample(frames, rate, target)
            words.append(f"resampled from {rate} to {target} Hz")
        else:
            words.append(f"{rate} Hz" if wanted_rate else f"{rate} Hz, which --sample-rate would change")
        pieces.append(frames)
    return _joined(pieces), list(dict.fromkeys(words))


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
    frames, words = _convert(_decode(path), 2 if channels == 2 else 1, wanted_rate)
    if dtype == np.int16:
        frames = np.rint(frames * 2**15).clip(-(2**15), 2**15 - 1)
    samples = np.ascontiguousarray(frames if is_interleaved else frames.T, dtype)
    return samples[0] if len(shape) == 1 else samples[None] if len(shape) == 3 else samples, words
