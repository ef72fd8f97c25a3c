"""Decodes a compressed picture, on the host."""

import io

import numpy as np

from clinfer import limits
from clinfer.errors import InputError, ModelError
from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Tensor, constant
from clinfer.ops.operands import require_choice
from clinfer.ops.registry import operator

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")  # those of the specification


@operator("ImageDecoder", 20, role="host")
def image_decoder(g: Builder, encoded: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    from PIL import Image

    require_choice("pixel_format", pixel_format, "RGB", "BGR", "Grayscale")
    if encoded.dtype != np.uint8 or encoded.rank != 1:
        raise ModelError(f"it needs a vector of bytes, not {encoded.dtype} {list(encoded.shape)}")
    is_grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(g.value(encoded).tobytes()), formats=_FORMATS) as picture:
            limits.PICTURE_PIXELS.check(picture.width * picture.height, "the picture", InputError)
            if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
                pixels = (
                    (np.asarray(picture) >> 8).astype(np.uint8)[:, :, None].repeat(1 if is_grey else 3, 2)
                )
            else:
                pixels = np.atleast_3d(np.asarray(picture.convert("L" if is_grey else "RGB")))
    except Image.DecompressionBombError as error:
        raise InputError(str(error)) from None
    except (OSError, ValueError, SyntaxError, EOFError):
        pixels = np.empty((0, 0, 1 if is_grey else 3), np.uint8)  # as the specification asks
    return constant(pixels[:, :, ::-1] if pixel_format == "BGR" else pixels)
