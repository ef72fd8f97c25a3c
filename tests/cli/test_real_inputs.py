"""Sounds, texts and literals, as people give them."""

import json
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.commands import assert_refused, clinfer, save_model, succeed
from tests.support.media import encoded, noise, tiff, without_xing

RATE = 22050


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copying(**ports):
    nodes = [("Identity", [name], f"{name}_out") for name in ports]
    return save_model(Path("m.onnx"), nodes, ports, {f"{name}_out": port for name, port in ports.items()})


def copied(*arguments):
    said = succeed("run", *arguments, "-o", "out.npz").err
    with np.load("out.npz") as arrays:
        return *arrays.values(), said


def refused(model, *arguments, words):
    Path("out.npz").write_bytes(b"earlier")
    result = clinfer("run", model, *arguments, "-o", "out.npz")
    assert_refused(result, words)
    assert Path("out.npz").read_bytes() == b"earlier" and len(result.err) < 400


def tone(rate, pitch=440):
    return 0.4 * np.sin(2 * np.pi * pitch * np.arange(rate) / rate)


SOUNDS = {
    **{f"{kind}.wav": (kind, 1e-4) for kind in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")},
    "phone.WAV": ("ULAW", 0.02),
    "bytes.wav": ("PCM_U8", 0.01),
    "a.flac": ("PCM_24", 1e-4),
    "a.aiff": ("PCM_16", 1e-4),
    "a.ogg": ("VORBIS", 0.1),
    "ü.mp3": ("MPEG_LAYER_III", 0.1),
}


@pytest.mark.parametrize("name", SOUNDS)
def test_stereo_of_any_sample_type_becomes_mono(name):
    soundfile.write(name, np.column_stack([tone(RATE), tone(RATE, 300)]), RATE, SOUNDS[name][0])
    samples, said = copied(copying(x=("f4", ["batch", "time"])), name)
    np.testing.assert_allclose(samples, [(tone(RATE) + tone(RATE, 300)) / 2], atol=SOUNDS[name][1])
    assert "mixed 2 channels" in said and "22050 Hz" in said


def test_resampling_keeps_the_pitch_and_drops_what_would_alias():
    soundfile.write("a.wav", tone(44100) + tone(44100, 12000), 44100, "FLOAT")
    samples, _ = copied(copying(x=("f4", ["time"])), "a.wav", "--sample-rate", 16000)
    np.testing.assert_allclose(samples[200:-200], tone(16000)[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "shape", "expected"),
    [("f4", [1, 2, "t"], lambda x: x.T[None] / 2**15), ("i2", ["t", 2], lambda x: x)],
)
def test_a_model_of_two_channels_gets_both(dtype, shape, expected):
    frames = np.random.default_rng(0).integers(-(2**15), 2**15, (50, 2), np.int16)
    soundfile.write("a.wav", frames, RATE)
    np.testing.assert_array_equal(copied(copying(x=(dtype, shape)), "a.wav")[0], expected(frames))


def test_a_recording_from_a_pipe_has_no_length_in_its_header():
    soundfile.write("a.wav", tone(RATE), RATE)
    whole, unknown = Path("a.wav").read_bytes(), struct.pack("<I", 0xFFFFFFFF)
    Path("a.wav").write_bytes(whole[:4] + unknown + whole[8:40] + unknown + whole[44:])
    np.testing.assert_allclose(copied(copying(x=("f4", ["time"])), "a.wav")[0], tone(RATE), atol=1e-4)


@pytest.mark.parametrize("suffix", ["wav", "flac", "aiff", "ogg", "mp3", "au"])
def test_bad_sounds(suffix, monkeypatch):
    model, path = copying(x=("f4", [1, "time"])), Path(f"a.{suffix}")
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 3 * RATE), RATE)
    whole = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setenv("CLINFER_MAX_TENSOR_BYTES", "100000")
        refused(model, path, words="CLINFER_MAX_TENSOR_BYTES")
    refused(model, path, "--sample-rate", 2 * 10**9, words="CLINFER_MAX_TENSOR_BYTES")
    for content in (b"", b"<html>Not found</html>", whole[:20], whole[: len(whole) * 2 // 3]):
        path.write_bytes(content)
        refused(model, path, words=str(path))


def test_what_a_sound_cannot_be():
    soundfile.write("none.wav", np.zeros(0), RATE)
    refused(copying(x=("f4", [1, "time"])), "none.wav", words="no samples")
    refused("m.onnx", "--sample-rate", 8000, words="no input is a sound")
    refused(copying(x=("f4", [1, 80, 3000])), "none.wav", words="spectrogram")


def test_sounds_are_a_job_unless_they_lie_among_other_inputs():
    Path("in").mkdir()
    soundfile.write("in/a.wav", tone(RATE), RATE)
    model = copying(x=("f4", [1, "time"]))
    assert "1 done" in succeed("run", model, "in", "-o", "out").err
    assert "1 done" in succeed("run", model, "in", "-o", "out", "--sample-rate", 8000).err
    assert np.load("out/a.wav.npz")["x_out"].shape == (1, 8000)
    np.save("in/b.npy", np.ones((1, 3), "f"))
    assert "1 of other kinds ignored" in succeed("run", model, "in", "-o", "out").err


def test_literals_take_the_models_types():
    model = copying(ids=("i4", [1, "n"]), gain=("f4", []), on=("?", [1]))
    ids, gain, on, _ = copied(model, "-i", "ids=[[101, 102]]", "-i", "gain=2", "-i", "on=true")
    assert (ids.tolist(), ids.dtype, gain.tolist(), gain.dtype, on.tolist()) == (
        [[101, 102]],
        "i4",
        2,
        "f4",
        [True],
    )


@pytest.mark.parametrize(
    ("literal", "words"),
    [
        ("[]", "empty"),
        ("[[1,2]", "neither a file nor a list"),
        ("[[1,2],[3]]", "differ in length"),
        ("[[1.5]]", "float64"),
        ("[[1,null]]", "other than numbers"),
        ("[[3000000000]]", "cannot hold"),
        (f"[[{10**30}]]", "64 bits"),
        pytest.param("[" * 9000, "neither", id="deep"),
        ("7.npy", "No such file"),
    ],
)
def test_bad_literals(literal, words):
    refused(copying(ids=("i4", [1, "n"])), "-i", f"ids={literal}", words=words)


def save_tokenizer(encoding="utf-8"):
    """It asks for truncation and padding, as published ones do."""
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "good", "day", "café"]
    frame = {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "vocab": {word: at for at, word in enumerate(words)}}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    parts = {"pre_tokenizer": {"type": "BertPreTokenizer"}, "post_processor": frame, "model": model}
    text = json.dumps({"version": "1.0", "truncation": cut, "added_tokens": [], **parts}, ensure_ascii=False)
    Path("tokenizer.json").write_text(text, encoding)


def encoder(length="n"):
    return copying(
        **dict.fromkeys(["attention_mask", "input_ids", "token_type_ids"], ("i8", ["batch", length]))
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_texts_become_a_padded_batch(encoding):
    save_tokenizer(encoding)
    mask, ids, kinds, _ = copied(
        encoder(), "--text", "good day café", "--text", "what", "--tokenizer", "tokenizer.json"
    )
    assert ids.tolist() == [[2, 4, 5, 6, 3], [2, 0, 3, 1, 1]]
    assert mask.tolist() == [[1] * 5, [1, 1, 1, 0, 0]] and not kinds.any()


def test_bad_texts_and_tokenizers():
    refused(model := encoder(4), "--text", "day", words="tokenizer.json is missing")
    save_tokenizer()
    assert copied(model, "--text", "day")[1].tolist() == [[2, 5, 3, 1]]
    refused(model, "--text", "good good day", words="has 5 tokens")
    refused(model, "--text", " ", words="empty")
    for content in (b"", Path("tokenizer.json").read_bytes()[:-30]):
        Path("tokenizer.json").write_bytes(content)
        refused(model, "--text", "day", words="damaged")


def test_verify_takes_text_as_run_does():
    save_tokenizer()
    Path("tokenizer.json").rename("words.json")
    words = "--tokenizer", "words.json"
    succeed("run", encoder(), "--text", "good day", *words, "-o", "out.npz")
    verifying = "verify", "m.onnx", "--expect", "out.npz", *words
    assert "gave 4 tokens" in succeed(*verifying, "--text", "good day").err
    assert clinfer(*verifying, "--text", "day good").status == 1
    assert_refused(clinfer(*verifying), "needs --text")


@pytest.mark.parametrize("shape", [[1, "time"], [1, 1, "height", "width"]])
def test_results_of_version_2_are_redone_only_if_their_files_were_misread(shape):
    mp3, ogg, pixels = encoded(noise(9000), "MP3"), encoded(noise(9000), "OGG"), np.ones((2, 3, 1), np.uint16)
    sounds = {"a.mp3": mp3, "a.ogg": ogg, "bare.mp3": without_xing(mp3), "chain.ogg": ogg * 2}
    pictures = {"a.tif": tiff(pixels), "b.tif": tiff(np.uint8(pixels), t262=0)}
    pictures |= {"negative.tif": tiff(pixels, t262=0), "planes.tif": tiff(pixels.repeat(3, 2), planar=True)}
    Path("in").mkdir()
    for name, content in (sounds if len(shape) == 2 else pictures).items():
        Path("in", name).write_bytes(content)
    job = "run", copying(x=("f4", shape)), "in", "-o", "out"
    assert "4 done" in succeed(*job).err
    for result in Path("out").iterdir():
        with zipfile.ZipFile(result, "a") as archive:
            archive.comment = archive.comment.replace(b'{"version": 3, "job"', b'{"version": 2, "job"')
    assert "2 done, 2 up to date" in succeed(*job).err
    kept = [path.name for path in Path("out").iterdir() if b'"version": 2' in path.read_bytes()]
    assert {name.partition(".")[0] for name in kept} <= {"a", "b"}
    assert "4 up to date" in succeed(*job).err
