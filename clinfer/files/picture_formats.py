"""Opens a picture, and puts right what Pillow would misread or refuse."""

import sys
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from clinfer.errors import InputError
from clinfer.files.arrays import refuse_impostors
from clinfer.files.preprocessing import PICTURE_FORMATS
from clinfer.limits import PICTURE_PIXELS

UNKNOWN_RANGE = "its pixels are floats, signed or of 32 bits, so their range is unknown; save it as .npy"
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = range(4)
_UNCOMPRESSED, _PACKBITS = 1, 32773
_PREMULTIPLIED, _STRAIGHT = (1,), (2,)
_PNG_DEPTH_AT = 24


class _Jpeg(JpegImagePlugin.JpegImageFile):
    def getexif(self) -> Image.Exif:
        """Opening looks up the resolution here, and an odd one would fail it."""
        return Image.Exif()


class _Tiff(TiffImagePlugin.TiffImageFile):
    """Pillow is told a layout that it decodes rightly, and `pixels` does the rest."""

    def getexif(self) -> Image.Exif:
        """Loading would follow every pointer in it."""
        return Image.Exif()

    def _setup(self) -> None:
        tags = self.tag_v2
        for unwanted in (Tag.Orientation, Tag.XResolution, Tag.YResolution):
            tags.pop(unwanted, None)
        self.bits = tags.get(Tag.BitsPerSample, (1,))[0]
        channels, photometric = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.PhotometricInterpretation)
        if set(tags.get(Tag.SampleFormat, (1,))) != {1} or self.bits > 16:
            raise InputError(UNKNOWN_RANGE)
        # With no word on it, only a scan of one bit has white as zero.
        self.is_negative = photometric == _WHITE_IS_ZERO or (photometric is None and self.bits == 1)
        if not photometric:
            tags[Tag.PhotometricInterpretation] = _RGB if channels > 2 else _BLACK_IS_ZERO
        is_planar = tags.get(Tag.PlanarConfiguration) == 2
        is_raw = tags.get(Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED
        if is_planar and is_raw:
            # Pillow's own decoder takes planes for bytes. This brings in libtiff, which reads the real tag.
            tags[Tag.Compression] = _PACKBITS
        self.was_misread = (
            photometric is None or (self.is_negative and self.bits > 8) or (is_planar and is_raw)
        )
        unread = InputError(
            f"this kind of TIFF, of {channels} x {self.bits} bits, is not read; save it as PNG"
        )
        alpha = tags.get(Tag.ExtraSamples)
        if channels == 2 and alpha in (_PREMULTIPLIED, _STRAIGHT) and is_planar:  # Pillow loses that plane
            raise unread
        self._alpha = alpha if channels == 2 and photometric != _PALETTE else None
        if self._alpha in (_PREMULTIPLIED, _STRAIGHT):
            tags[Tag.ExtraSamples] = _STRAIGHT
            if self.bits == 16:  # as four bytes
                tags[Tag.PhotometricInterpretation], tags[Tag.SamplesPerPixel] = _RGB, 4
                tags[Tag.BitsPerSample] = (8,) * 4
        try:
            super()._setup()
        except SyntaxError:
            raise unread from None

    def pixels(self) -> Image.Image:
        is_big_endian = sys.byteorder == "big" if self.use_load_libtiff else self.tag_v2.prefix == b"MM"
        self.load()
        if self._alpha in (_PREMULTIPLIED, _STRAIGHT):
            values = np.array(self)
            values = values[..., not is_big_endian :: 2] if self.bits == 16 else values
            mode = "La" if self._alpha == _PREMULTIPLIED else "LA"
            values = np.array(Image.frombytes(mode, self.size, values.tobytes()).convert("LA"))
            values[..., 0] ^= 255 * self.is_negative
            return Image.fromarray(values)
        if not self.is_negative:
            return self
        values = np.asarray(self)
        return Image.fromarray(2**self.bits - 1 - values if self.bits > 8 else ~values)


def open_picture(file: IO[bytes]) -> Image.Image:
    """Reads only its header."""
    refuse_impostors(start := file.read(32))
    file.seek(0)
    # Pillow's guards are the whole process's, as on a Dask worker: they are moved, and never removed.
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, PICTURE_PIXELS.value)
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
    try:
        if start.startswith(b"\xff\xd8\xff"):
            return _Jpeg(file)
        if start.startswith(tuple(TiffImagePlugin.PREFIXES)):
            return _Tiff(file)
        Image.init()
        # Only these formats: others would have Pillow start outside programs.
        opened = Image.open(file, formats=[name for name in PICTURE_FORMATS if name in Image.OPEN])
    except (UnidentifiedImageError, SyntaxError):
        raise InputError("this is no picture of a known kind, or it is damaged") from None
    except Image.DecompressionBombError:
        raise InputError(f"it has far too many pixels; {PICTURE_PIXELS.variable} sets the limit") from None
    if opened.format == "PNG" and opened.mode in ("L", "RGB") and "transparency" in opened.info:
        opened.info["key_bits"] = start[_PNG_DEPTH_AT]
    return opened


def _has_scaled_key(opened: Image.Image) -> bool:
    """Whether it is a PNG whose pixels Pillow brings to 8 bits, but not its transparent colour."""
    return bool(opened.info.get("key_bits", 8) != 8)


def _with_key_as_alpha(opened: Image.Image, file: IO[bytes]) -> Image.Image:
    values, key = np.asarray(opened), opened.info["transparency"]
    if opened.mode == "L":
        is_opaque = values != key * 255 // (2 ** opened.info["key_bits"] - 1)
    else:
        low_bytes: Any = Image.open(file, formats=["PNG"])
        low_bytes.tile = [(*low_bytes.tile[0][:3], "RGB;16L")]
        is_opaque = (values.astype(np.uint16) << 8 | np.asarray(low_bytes) != key).any(axis=2)
    return Image.fromarray(np.dstack([values, is_opaque * np.uint8(255)]))


def _orientation(opened: Image.Image) -> int | None:
    try:
        stated = Image.Image.getexif(opened).get(Tag.Orientation, 1)
        return stated[0] if isinstance(stated, bytes) else int(stated)
    except Exception:  # whatever is wrong with it, the pixels are sound
        return None


def decode_picture(opened: Image.Image, file: IO[bytes]) -> tuple[Image.Image, int | None]:
    """The pixels as they are stored, and their EXIF orientation: None if that data is beyond reading."""
    if isinstance(opened, _Tiff):
        orientation = _orientation(opened)  # loading lets go of the file
        return opened.pixels(), orientation
    opened.load()  # a PNG's EXIF data may follow its pixels
    return _with_key_as_alpha(opened, file) if _has_scaled_key(opened) else opened, _orientation(opened)


def was_misread(path: Path) -> bool:
    """Whether Pillow on its own may give other pixels."""
    with path.open("rb") as file:
        opened = open_picture(file)
    return opened.was_misread if isinstance(opened, _Tiff) else _has_scaled_key(opened)
