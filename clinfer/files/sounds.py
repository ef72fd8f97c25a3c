"""Decodes a sound file: into the samples that a model's input takes, or block by block."""

import mmap as mapping
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from mmap import ACCESS_READ, mmap
from pathlib import Path

import numpy as np
import soundfile  # type: ignore[import-untyped]
import soxr  # type: ignore[import-untyped]

from clinfer.dtypes import is_float
from clinfer.engine.feeds import shape_text
from clinfer.errors import InputError
from clinfer.files.arrays import Array, reading, refuse_impostors
from clinfer.files.containers import streams_in
from clinfer.files.containers.stream import Stream, StreamFile
from clinfer.ir.graph import Port
from clinfer.limits import TENSOR_BYTES

_BLOCK_SAMPLES = 1 << 19  # before and after resampling, of all channels


class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or soundfile seeks after a read, which fails where the stream's own numbering is off."""
        return False


def _mapped(path: Path) -> mmap:
    with path.open("rb") as file:
        refuse_impostors(file.read(32))
        return mmap(file.fileno(), 0, access=ACCESS_READ)


@contextmanager
def _decoding(path: Path) -> Iterator[mmap]:
    try:
        with _mapped(path) as data:
            yield data
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"this is no sound of a known kind, or it is damaged ({error.error_string})"
        ) from None


def _truncated(found: int, length: int) -> InputError:
    return InputError(f"the file is truncated: it has {found} of its {length} samples")


def _read(data: mmap, stream: Stream) -> tuple[Array, int]:
    with _Decoder(StreamFile(data, stream)) as sound:
        frames = sound.read(length := stream.samples or sound.frames, "float32", always_2d=True)
    if len(frames) < length:
        raise _truncated(len(frames), length)
    return frames, sound.samplerate


def _decode(path: Path) -> list[tuple[Array, int]]:
    """For each of its streams: frames by channels, from -1 to 1, and their rate."""
    streams, size = [], 0
    with _decoding(path) as data:
        for stream in streams_in(data):
            with _Decoder(StreamFile(data, stream)) as sound:
                size += 4 * (stream.samples or sound.frames) * sound.channels
                streams += [stream] if sound.frames else []
            TENSOR_BYTES.check(size, "decoding it", InputError)
        if not streams:
            raise InputError("it holds no samples")
        return [_read(data, stream) for stream in streams]


class Recording:
    """A file of any length. Making one checks its headers."""

    def __init__(self, path: Path, shown: Path | None = None) -> None:
        """Errors name it as `shown`."""
        self.path, self._shown, self.seconds = path, shown or path, 0.0
        self._streams: list[tuple[int, Stream]] = []  # each with its rate
        with reading(self._shown), _decoding(path) as data:
            for stream in streams_in(data):
                with _Decoder(StreamFile(data, stream)) as sound:
                    self.seconds += (stream.samples or sound.frames) / sound.samplerate
                    self._streams += [(sound.samplerate, stream)] if sound.frames else []
            if not self._streams:
                raise InputError("it holds no samples")

    def blocks(self, wanted_rate: int) -> Iterator[Array]:
        """Its channels mixed into one, at this rate."""
        with reading(self._shown), _decoding(self.path) as data:
            for rate, alike in groupby(self._streams, lambda pair: pair[0]):
                size = max(min(_BLOCK_SAMPLES, _BLOCK_SAMPLES * rate // wanted_rate), 1)
                blocks = (block for _, stream in alike for block in _mixed_blocks(data, stream, size))
                yield from blocks if rate == wanted_rate else _resampled(blocks, rate, wanted_rate)


def _mixed_blocks(data: mmap, stream: Stream, size: int) -> Iterator[Array]:
    with _Decoder(StreamFile(data, stream)) as sound:
        length, done = stream.samples or sound.frames, 0
        while done < length:
            frames = sound.read(min(max(size // sound.channels, 1), length - done), "float32", always_2d=True)
            if not len(frames):
                raise _truncated(done, length)
            if not np.isfinite(frames).all():
                raise InputError(f"it holds NaN or infinity after {done / sound.samplerate:.0f} seconds")
            if hasattr(mapping, "MADV_DONTNEED"):  # or all that was read would count as the process's memory
                data.madvise(mapping.MADV_DONTNEED)
            done += len(frames)
            yield sum(frames.T[1:], frames[:, 0]) / sound.channels


def _resampled(blocks: Iterable[Array], rate: int, wanted_rate: int) -> Iterator[Array]:
    resampler = soxr.ResampleStream(rate, wanted_rate, 1)
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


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
