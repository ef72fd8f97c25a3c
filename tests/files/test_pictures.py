"""Pictures of every kind give the clean picture's tensor, and the flags do what they say."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from clinfer.errors import InputError
from clinfer.files import load_feeds
from clinfer.files.preprocessing import parse_preprocessing
from clinfer.ir.graph import Port
from tests.support.commands import DIGITS, assert_near, digit_scores, succeed
from tests.support.graphs import Const, single
from tests.support.media import tiff

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (6, 10, 3), np.uint8)
GREY = PIXELS[..., 0]


def load(path, shape=("n", 3, "h", "w"), dtype=np.float32, **flags):
    ports = [Port("x", np.dtype(dtype), shape)]
    feeds, notes = load_feeds(ports, [path], preprocessing=parse_preprocessing(**flags))
    return feeds["x"], "\n".join(notes)


def tensor(pixels):
    planes = np.stack([pixels] * 3) if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    return planes[None].astype(np.float32) / 255


def saved(tmp_path, picture, name="p.png", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(tmp_path / name, **options)
    return tmp_path / name


@pytest.mark.parametrize("name", ["p.png", "P.PNG", "ein bild ü.bmp", "p.tif", "p.ppm", "p.webp"])
def test_lossless_formats_give_the_pixels(name, tmp_path):
    assert_near(load(saved(tmp_path, PIXELS, name, lossless=True))[0], tensor(PIXELS))


def test_the_content_decides_the_format(tmp_path):
    for name in ("really a png.jpg", "no extension"):
        assert_near(load(saved(tmp_path, PIXELS, name, format="PNG"))[0], tensor(PIXELS))


# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize("name", ["p.png", "p.jpg", "p.tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_turns_a_picture_upright(orientation, name, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    quality = {"quality": 100, "subsampling": 0} if name == "p.jpg" else {}
    array, notes = load(saved(tmp_path, STORED[orientation], name, exif=exif, **quality))
    np.testing.assert_allclose(array, tensor(PIXELS), atol=0.02 if quality else 1e-6)
    assert "EXIF" in notes


def palette():
    picture = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    picture.putpalette(PIXELS.tobytes())
    return picture


def cmyk():
    return Image.frombytes("CMYK", (10, 6), np.dstack([255 - PIXELS, 0 * GREY]).tobytes())


KINDS = {
    "grey.png": (GREY, GREY, "grey to RGB"),
    "bits.png": (GREY > 127, 255 * (GREY > 127), "black and white"),
    "palette.png": (palette(), PIXELS, "palette"),
    "palette.gif": (palette(), PIXELS, "palette"),
    "opaque.png": (np.dstack([PIXELS, np.full_like(GREY, 255)]), PIXELS, "white"),
    "cmyk.tif": (cmyk(), PIXELS, "CMYK"),
    "deep.png": (GREY.astype(np.uint16) * 257, GREY, "16 bits"),
    "deep.pgm": (GREY.astype(np.uint16) * 257, GREY, "16 bits"),
    "deep.tif": ((GREY.astype(np.uint16) * 257).astype(">u2"), GREY, "16 bits"),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_of_picture_gives_the_clean_tensor(name, tmp_path):
    picture, clean, note = KINDS[name]
    array, notes = load(saved(tmp_path, picture, name))
    assert_near(array, tensor(clean))
    assert note in notes


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    np.testing.assert_allclose(
        load(saved(tmp_path, cmyk(), "p.jpg", quality=100))[0], tensor(PIXELS), atol=0.02
    )


def test_transparency_shows_white_unless_the_model_takes_it(tmp_path):
    alpha = PIXELS[..., 1:2]
    path = saved(tmp_path, np.dstack([PIXELS, alpha]))
    np.testing.assert_allclose(load(path)[0], tensor(PIXELS * (alpha / 255) + 255 - alpha), atol=1 / 255)
    assert_near(load(path, (1, 4, 6, 10))[0], tensor(np.dstack([PIXELS, alpha])))
    expected = PIXELS.copy()
    expected[0, 3] = 255
    assert_near(load(saved(tmp_path, palette(), transparency=3))[0], tensor(expected))


def test_the_model_decides_layout_and_type(tmp_path):
    path = saved(tmp_path, PIXELS)
    np.testing.assert_array_equal(load(path, ("n", "h", "w", 3), np.uint8)[0], PIXELS[None])
    assert_near(load(path, (3, 6, 10))[0], tensor(PIXELS)[0])
    luma = PIXELS @ [0.299, 0.587, 0.114] / 255
    np.testing.assert_allclose(load(path, (1, 1, 6, 10), np.float16)[0][0, 0], luma, atol=1 / 255)


def test_scale_mean_std_and_order_apply_to_the_right_channels(tmp_path):
    flags = {"scale": 255, "mean": "120,110,100", "std": "2, 4, 8", "channel_order": "BGR", "crop": "4x6"}
    array, notes = load(saved(tmp_path, PIXELS), **flags)
    expected = (PIXELS[1:5, 2:8].astype(float) - [120, 110, 100]) / [2, 4, 8]
    assert_near(array, np.float32(expected[..., ::-1].transpose(2, 0, 1)[None]))
    assert "crop the centre 4x6; BGR from 0 to 255; mean 120,110,100; std 2,4,8" in notes


def resized(pixels, height, width):
    sizes = Const([1, 3, height, width], np.int64)
    return single(
        "Resize", tensor(pixels), None, None, sizes, mode="linear", antialias=1, exclude_outside=1
    ).run_onnxruntime()[0]


def test_a_picture_is_stretched_to_the_model_by_default(tmp_path):
    array, notes = load(saved(tmp_path, PIXELS), (1, 3, 9, 4))
    np.testing.assert_allclose(array, resized(PIXELS, 9, 4), atol=1.5 / 255)
    assert "resize to 9x4" in notes


def test_the_imagenet_preset(tmp_path):
    pixels = RNG.integers(0, 256, (300, 450, 3), np.uint8)
    mean, std = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
    array, notes = load(saved(tmp_path, pixels), preset="imagenet")
    np.testing.assert_allclose(
        array * std + mean, resized(pixels, 256, 384)[..., 16:240, 80:304], atol=1.5 / 255
    )
    assert "resize the shorter side to 256; crop the centre 224x224" in notes
    assert load(tmp_path / "p.png", (1, 3, 96, 96), preset="imagenet")[0].shape == (1, 3, 96, 96)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": ("n", 128)}, "takes no picture"),
        ({"shape": (1, 3, 6, 10), "dtype": np.int64}, "takes no picture"),
        ({"dtype": np.uint8, "mean": "0.5"}, "takes bytes"),
        ({"shape": (1, 1, 6, 10), "preset": "imagenet"}, "1 channels"),
        ({"crop": "8"}, "smaller than the crop"),
        ({"shape": (1, 3, 6, 10), "resize": "8x8"}, r"takes \[1, 3, 6, 10\]"),
        ({"resize": "900000"}, "CLINFER_MAX_PICTURE_PIXELS"),
    ],
)
def test_what_cannot_be_done_is_refused(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        load(saved(tmp_path, PIXELS), **options)


def test_run_takes_a_picture_and_prints_the_preprocessing(tmp_path):
    grey = RNG.integers(0, 256, (8, 8), np.uint8)
    result = succeed("run", DIGITS, saved(tmp_path, grey), "--mean", 1, "--std", -1, "-o", tmp_path / "y.npy")
    assert_near(np.load(tmp_path / "y.npy"), digit_scores(1 - tensor(grey)[:, :1]))
    assert "resize to 8x8; grey from 0 to 1; mean 1; std -1" in result.err


def test_the_range_of_32_bit_pixels_is_not_guessed(tmp_path):
    with pytest.raises(InputError, match="range is unknown"):
        load(saved(tmp_path, GREY.astype(np.int32), "p.tiff"))


def test_16_bit_pixels_that_fit_in_8_get_a_note(tmp_path):
    assert "nearly black" in load(saved(tmp_path, GREY.astype(np.uint16), "p.tiff"))[1]


def written(tmp_path, content, name="p.tif"):
    (tmp_path / name).write_bytes(content)
    return tmp_path / name


def deepened(pixels, bits):
    """The low bytes differ from the high ones, but too little to change the rounding."""
    pixels = np.atleast_3d(pixels)
    return pixels if bits == 8 else pixels.astype(np.uint16) * 257 ^ 1


ALPHA = PIXELS[..., 1] | 128
OVER_WHITE = GREY * (ALPHA / 255) + 255 - ALPHA
TIFFS = {
    "white is zero": (255 - GREY, {"t262": 0}, GREY),
    "no photometric": (GREY, {"t262": None}, GREY),
    "colour": (PIXELS, {}, PIXELS),
    "cmyk": (np.dstack([255 - PIXELS, 0 * GREY]), {"t262": 5}, PIXELS),
    "grey with alpha": (np.dstack([GREY, ALPHA]), {"t338": 2}, OVER_WHITE),
    "negative with alpha": (np.dstack([255 - GREY, ALPHA]), {"t262": 0, "t338": 2}, OVER_WHITE),
    "premultiplied grey": (np.dstack([np.uint8(GREY * (ALPHA / 255)), ALPHA]), {"t338": 1}, OVER_WHITE),
    "premultiplied": (np.dstack([*[np.uint8(GREY * (ALPHA / 255))] * 3, ALPHA]), {"t338": 1}, OVER_WHITE),
    "turned negative": (255 - np.rot90(GREY), {"t262": 0, "t274": 6}, GREY),
}


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("bits", "order"), [(8, "<"), (16, "<"), (16, ">")])
@pytest.mark.parametrize("kind", TIFFS)
def test_a_kind_of_tiff_gives_the_clean_tensor(kind, bits, order, planar, tmp_path):
    stored, tags, clean = TIFFS[kind]
    path = written(tmp_path, tiff(deepened(stored, bits), order, planar, **tags))
    if planar and stored.shape[-1] == 2:
        with pytest.raises(InputError, match=f"2 x {bits} bits"):
            load(path)
        return
    array, notes = load(path)
    np.testing.assert_allclose(array, tensor(clean), atol=2.5 / 255 if "t338" in tags else 1e-6)
    assert "damaged" not in notes


@pytest.mark.parametrize("compression", ["raw", "group4", "tiff_lzw"])
def test_a_scan_whose_white_is_zero(compression, tmp_path):
    path = saved(tmp_path, GREY > 127, "p.tif", compression=compression, tiffinfo={262: 0})
    assert_near(load(path)[0], tensor(255 * (GREY > 127)))


def test_a_compressed_negative_of_16_bits(tmp_path):
    path = saved(
        tmp_path, deepened(255 - GREY, 16)[..., 0], "p.tif", compression="tiff_lzw", tiffinfo={262: 0}
    )
    assert_near(load(path)[0], tensor(GREY))


def test_signed_bytes_are_not_taken_for_unsigned(tmp_path):
    with pytest.raises(InputError, match="range is unknown"):
        load(written(tmp_path, tiff(GREY.view(np.int8)[..., None], t339=2)))


def test_lab_for_a_model_of_one_channel(tmp_path):
    path = saved(tmp_path, Image.fromarray(GREY).convert("RGB").convert("LAB"), "p.tif")
    np.testing.assert_allclose(load(path, (1, 1, 6, 10))[0], tensor(GREY)[:, :1], atol=2.5 / 255)


@pytest.mark.parametrize("most", [15, 100, 1000, 4095])
def test_a_pgm_has_its_own_white(most, tmp_path):
    values = RNG.integers(0, most + 1, GREY.shape).astype(">u2" if most > 255 else "u1")
    path = written(tmp_path, b"P5 10 6 %d\n" % most + values.tobytes(), "p.pgm")
    np.testing.assert_allclose(load(path)[0], tensor(values / most * 255), atol=0.51 / 255)


def png(bits, colour, width, row, key):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBB3x", width, 1, bits, colour)
    chunks = header, b"tRNS" + np.array(key, ">u2").tobytes(), b"IDAT" + zlib.compress(b"\0" + row), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (png(2, 0, 4, b"\x1b", 1), [0, 255, 170, 255]),
        (png(4, 0, 2, b"\x38", 8), [51, 255]),
        (png(16, 0, 2, b"\x10\x20\x10\x21", 0x1020), [255, 16]),
        (png(16, 2, 3, b"\x10\x20" * 3 + b"\x10\x21" * 3 + b"\x20\x20" * 3, [0x1020] * 3), [255, 16, 32]),
    ],
    ids=["2 bits", "4 bits", "16 bits", "colour"],
)
def test_the_transparent_colour_has_the_depth_of_the_file(content, expected, tmp_path):
    assert_near(load(written(tmp_path, content, "p.png"))[0], tensor(np.array([expected])))


def exif_of(*tags):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)


TURNED, INCHES = (274, 3, 1, b"\6"), (296, 3, 1, b"\2")
ODD_EXIF = {
    "resolution as text": (exif_of(TURNED, (282, 2, 3, b"72")), STORED[6], "upright"),
    "resolution as one letter": (exif_of(TURNED, (282, 2, 2, b"7"), INCHES), STORED[6], "upright"),
    "pointer as text": (exif_of(TURNED, (34853, 2, 3, b"ab")), STORED[6], "upright"),
    "orientation as text": (exif_of((274, 2, 2, b"6")), STORED[6], "upright"),
    "orientation as a byte": (exif_of((274, 1, 1, b"\6")), STORED[6], "upright"),
    "orientation of zero": (exif_of((274, 3, 1, b"")), PIXELS, ""),
    "no EXIF at all": (b"Exif\0\0something else", PIXELS, "ignored its EXIF"),
}


@pytest.mark.parametrize("name", ["p.jpg", "p.png", "p.webp"])
@pytest.mark.parametrize("oddity", ODD_EXIF)
def test_odd_exif_data_spoils_no_picture(oddity, name, tmp_path):
    exif, stored, note = ODD_EXIF[oddity]
    array, notes = load(saved(tmp_path, stored, name, exif=exif, quality=100, subsampling=0, lossless=True))
    np.testing.assert_allclose(array, tensor(PIXELS), atol=0.02)
    assert note in notes and ("upright" in notes) == (note == "upright")


def test_a_jpeg_with_a_second_view(tmp_path):
    options = {"save_all": True, "append_images": [Image.new("RGB", (4, 4))], "exif": exif_of(TURNED)}
    path = saved(tmp_path, STORED[6], "p.jpg", format="MPO", quality=100, subsampling=0, **options)
    np.testing.assert_allclose(load(path)[0], tensor(PIXELS), atol=0.02)


def test_a_png_with_a_long_history(tmp_path):
    (texts := PngInfo()).add_text("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert_near(load(saved(tmp_path, PIXELS, pnginfo=texts))[0], tensor(PIXELS))
