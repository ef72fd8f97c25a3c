"""Sound files and TIFFs, built as other programs write them."""

import io
import struct

import numpy as np
import soundfile


def noise(length, channels=1, seed=0):
    """Exact in 16 bits. It starts loud and ends quiet, so that the first frames mislead about the rest."""
    values = np.random.default_rng(seed).integers(-9000, 9000, (length, channels))
    values[length // 4 :] //= 2000
    return np.float32(values / 2**15)


def encoded(frames, kind, subtype=None, rate=44100, **options):
    soundfile.write(file := io.BytesIO(), frames, rate, subtype, format=kind, **options)
    return file.getvalue()


def decoded(content):
    return soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)[0]


def without_xing(mp3):
    """The first frame is mostly zeros, so the second is the next that starts alike."""
    return mp3[mp3.index(mp3[:2], max(mp3.find(b"Xing"), mp3.find(b"Info")) + 156) :]


def tiff(values, order="<", planar=False, bits=None, **tags):
    """Uncompressed, of rows by columns by channels. `t262=0` sets that tag, and None leaves one out."""
    height, width, channels = values.shape
    values = values.astype(values.dtype.newbyteorder(order))
    strips = [plane.tobytes() for plane in values.transpose(2, 0, 1)] if planar else [values.tobytes()]
    fields = {256: width, 257: height, 258: [bits or 8 * values.itemsize] * channels, 259: 1, 277: channels}
    fields |= {262: 2 if channels > 2 else 1, 278: height, 284: 1 + planar, 279: list(map(len, strips))}
    fields[273] = [8 + index * len(strips[0]) for index in range(len(strips))]
    fields |= {int(name[1:]): value for name, value in tags.items()}
    body, entries = b"".join(strips), []
    for tag, value in sorted((tag, value) for tag, value in fields.items() if value is not None):
        packed = np.array(value, f"{order}u2").tobytes()
        count = len(packed) // 2
        if count > 2:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries.append(struct.pack(f"{order}HHI4s", tag, 3, count, packed))
    head = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)
