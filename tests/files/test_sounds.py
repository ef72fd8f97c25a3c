"""Sounds that were piped, tagged or joined give all their samples, and damaged ones an error."""

import re
import struct

import numpy as np
import pytest
import soxr

from clinfer.errors import InputError
from clinfer.files import load_feeds
from clinfer.files.containers.ogg import checksum
from clinfer.files.preprocessing import Preprocessing
from clinfer.ir.graph import Port
from tests.support.media import decoded, encoded, noise, without_xing

FRAMES, OTHER = noise(40000), noise(30000, seed=1)
KINDS = {
    "wav": ("WAV",),
    "aiff": ("AIFF",),
    "flac": ("FLAC",),
    "mp3": ("MP3",),
    "vorbis": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS", 48000),
}
ID3V1 = b"TAG" + b"title".ljust(125, b"\0")
COVER = np.random.default_rng(0).bytes(16383)
ID3V2 = b"ID3\3\0\0\0\0\x7f\x7f" + COVER
APE_ENDS = [b"APETAGEX" + struct.pack("<4I8x", 2000, len(COVER) + 32, 1, x << 29) for x in (5, 4)]
APE = COVER.join(APE_ENDS)
MP3_DELAY = 576 + 529  # the encoder's and the decoder's


@pytest.fixture
def load(tmp_path):
    def load(content, rate=0):
        (path := tmp_path / "sound.wav").write_bytes(content)
        ports = [Port("x", np.dtype("f4"), ("time", 1))]
        return load_feeds(ports, [path], preprocessing=Preprocessing(sample_rate=rate))[0]["x"]

    return load


def assert_same(actual, *parts):
    np.testing.assert_allclose(actual, np.concatenate(parts), rtol=0, atol=1e-6, strict=True)


def piped_flac(frames, **options):
    content = encoded(frames, "FLAC", **options)
    return content[:22] + bytes(20) + content[42:]


def ogg_pages(content):
    return re.split(b"(?=OggS)", content)[1:]


def ogg_page(packet, serial, number, flags):
    table = bytes([255] * (len(packet) // 255) + [len(packet) % 255])
    page = b"OggS\0" + struct.pack("<B8xII4xB", flags, serial, number, len(table)) + table + packet
    return page[:22] + struct.pack("<I", checksum(page)) + page[26:]


@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
@pytest.mark.parametrize(("rate", "channels"), [(44100, 2), (48000, 1), (22050, 2), (8000, 1)])
@pytest.mark.parametrize("direction", [1, -1])
def test_an_mp3_with_no_xing_frame(load, mode, rate, channels, direction):
    frames = noise(40000, channels)[::direction]
    content = encoded(frames, "MP3", rate=rate, bitrate_mode=mode, compression_level=0.6)
    samples = load(without_xing(content))
    assert len(samples) < len(frames) + 3 * 1152
    assert_same(samples[MP3_DELAY:][: len(frames)], decoded(content).mean(1, keepdims=True))


def test_an_mp3_inside_a_wav(load):
    mp3 = without_xing(encoded(FRAMES, "MP3"))
    chunks = struct.pack("<4s4sIH14x4sI", b"WAVE", b"fmt ", 16, 0x55, b"data", len(mp3)) + mp3
    assert_same(load(b"RIFF" + struct.pack("<I", len(chunks)) + chunks), load(mp3))


@pytest.mark.parametrize("length", [1, 200, 4096, 4097, 600_000])
@pytest.mark.parametrize("rate", [44100, 11025])
def test_a_piped_flac(load, length, rate):
    assert_same(load(piped_flac(frames := noise(length), rate=rate) + ID3V1), frames)


def test_flac_in_ogg(load):
    native = piped_flac(FRAMES)
    first = ogg_page(b"\x7fFLAC\1\0\0\1" + native[:42], 7, 0, 2)
    assert_same(load(first + ogg_page(native[42:], 7, 1, 4)), FRAMES)


@pytest.mark.parametrize(
    ("kind", "before", "size"),
    [
        *(("WAV", b"data", struct.pack("<I", size)) for size in (0, 0x7FFFF000, 2**31, 2**32 - 1)),
        *(("AIFF", b"SSND", struct.pack(">I", size)) for size in (0, 0x7F000008)),
        ("AU", b".snd....", b"\xff" * 4),
        ("CAF", b"data", b"\xff" * 8),
        ("RF64", b"ds64....", bytes(24)),
    ],
)
def test_a_header_with_no_length(load, kind, before, size):
    content = bytearray(encoded(FRAMES, kind))
    if kind in ("WAV", "AIFF"):
        content[4:8] = size
    at = re.search(before, content, re.S).end()
    content[at : at + len(size)] = size
    assert_same(load(content), FRAMES)


def test_headers_that_were_written_again_into_a_pipe(load):
    empty, whole = encoded(FRAMES[:0], "CAF"), encoded(FRAMES, "CAF")
    assert_same(load(empty + empty + whole[len(empty) :] + whole[: len(empty)]), FRAMES)


def test_a_chunk_after_no_samples_is_no_sound(load):
    chunks = encoded(FRAMES[:0], "WAV")[8:] + b"LIST\4\0\0\0INFO"
    with pytest.raises(InputError, match="no samples"):
        load(b"RIFF" + struct.pack("<I", len(chunks)) + chunks)


def test_a_codec_that_cannot_seek(load):
    assert len(load(encoded(FRAMES, "WAV", "GSM610", 8000))) >= len(FRAMES)


@pytest.mark.parametrize("kind", KINDS)
def test_tags_change_nothing(load, kind):
    content = encoded(FRAMES, *KINDS[kind])
    assert_same(load(ID3V2 + ID3V2 + bytes(99) + content + APE + ID3V1), decoded(content))


@pytest.mark.parametrize("kind", KINDS)
def test_joined_files(load, kind):
    parts = [encoded(frames, *KINDS[kind]) for frames in (FRAMES, OTHER)]
    assert_same(load(parts[0] + parts[1] + parts[1]), *map(decoded, [*parts, parts[1]]))


def test_joined_mp3s_with_tags_and_without_xing_frames(load):
    whole = encoded(FRAMES, "MP3")
    bare = without_xing(encoded(OTHER, "MP3"))
    assert_same(load(ID3V2 + whole + APE + ID3V1 + ID3V2 + bare + COVER), decoded(whole), load(bare))
    assert len(load(bare + ID3V1 + ID3V2 + bare)) == 2 * len(load(bare))


@pytest.mark.parametrize("kind", ["OGG", "MP3"])
@pytest.mark.parametrize("wanted", [0, 16000])
def test_a_chain_that_changes_rate_and_channels(load, kind, wanted):
    parts = {44100: encoded(FRAMES, kind), 22050: encoded(noise(9000, 2), kind, rate=22050)}
    mono = {rate: decoded(part).mean(1, keepdims=True) for rate, part in parts.items()}
    expected = [soxr.resample(frames, rate, wanted or 44100) for rate, frames in mono.items()]
    assert_same(load(b"".join(parts.values()), wanted), *expected)


def test_other_streams_in_an_ogg_are_passed_over(load):
    first, *rest = ogg_pages(content := encoded(FRAMES, "OGG"))
    pages = [ogg_page(b"fishead\0", 1, 0, 2), first, ogg_page(b"", 1, 1, 4), *rest]
    assert_same(load(b"".join(pages)), decoded(content))


def whole_files():
    loud = np.random.default_rng(0).uniform(-0.5, 0.5, 100_000)
    files = {kind: encoded(loud, *KINDS[kind]) for kind in ("flac", "mp3", "vorbis", "opus")}
    files |= {f"joined {kind}": content * 2 for kind, content in files.items()}
    return files | {"piped flac": piped_flac(loud), "bare mp3": without_xing(files["mp3"])}


COMPRESSED = whole_files()
ALL = COMPRESSED | {kind: encoded(OTHER, kind) for kind in ("WAV", "RF64", "W64", "AIFF", "AU", "CAF")}


@pytest.mark.parametrize("name", ALL)
def test_a_cut_file_is_refused(load, name):
    for kept in (len(ALL[name]) * 2 // 3, -30):
        with pytest.raises(InputError, match=r"truncated|damaged"):
            load(ALL[name][:kept])


@pytest.mark.parametrize("name", COMPRESSED)
def test_a_hole_is_refused(load, name):
    content = COMPRESSED[name]
    for at in (len(content) // 3, len(content) // 2 - 600, len(content) * 9 // 10):
        with pytest.raises(InputError, match=r"truncated|damaged"):
            load(content[:at] + bytes(1200) + content[at + 1200 :])


def test_an_ogg_that_lacks_any_page_is_refused(load):
    pages = ogg_pages(encoded(noise(200_000), "OGG") + encoded(OTHER, "OGG"))
    for lost in range(len(pages)):
        with pytest.raises(InputError, match=r"truncated|damaged"):
            load(b"".join(pages[:lost] + pages[lost + 1 :]))


@pytest.mark.parametrize("name", COMPRESSED)
def test_the_limit_covers_all_streams_and_precedes_decoding(load, name, monkeypatch):
    monkeypatch.setenv("CLINFER_MAX_TENSOR_BYTES", str(load(COMPRESSED[name]).nbytes - 1))
    monkeypatch.delattr("soundfile.SoundFile.read")
    with pytest.raises(InputError, match="CLINFER_MAX_TENSOR_BYTES"):
        load(COMPRESSED[name])
