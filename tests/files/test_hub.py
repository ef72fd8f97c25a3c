import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

import clinfer as package
from clinfer.errors import DeviceError, ModelError
from clinfer.files.hub import fetch_model, local_path
from tests.support.commands import DIGIT, DIGITS, assert_near, assert_refused, clinfer, digit_scores, succeed
from tests.support.hub import mock_hub

SAFETENSORS = b"\x08" + bytes(7) + b'{"a":{}}'


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "hub") as server:
        yield server


def empty(*names):
    return {name: json.dumps({"name": name}).encode() for name in names}


def digits_with_data(folder, location):
    onnx.save(onnx.load(DIGITS), folder / "m.onnx", save_as_external_data=True, location=location)
    return (folder / "m.onnx").read_bytes(), (folder / location).read_bytes()


def test_one_variant_comes_with_its_data_and_runs_offline_too(hub, tmp_path, monkeypatch):
    location = "w" * 130  # its length takes two bytes
    model, data = digits_with_data(tmp_path, location)
    needed = {"onnx/model.onnx": model, f"onnx/{location}": data}
    needed |= empty("config.json", "tokenizer.json", "1_Pooling/config.json")
    spare = empty("onnx/model_q4.onnx", "onnx/model_q4.onnx_data", "model.safetensors", "code.py", "a/b.json")
    hub.repositories["a/digits"] = needed | spare
    succeed("run", "hf:a/digits", DIGIT, "-o", tmp_path / "out.npy")
    assert_near(np.load(tmp_path / "out.npy"), digit_scores(np.load(DIGIT)))
    path = fetch_model("hf:a/digits")
    assert sorted(hub.downloads) == sorted(needed)

    hub.is_down = True
    assert fetch_model("hf:a/digits") == path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    session = package.InferenceSession("hf:a/digits")
    assert_near(session.run(None, {"image": np.load(DIGIT)})[0], np.load(tmp_path / "out.npy"))


def test_offline_no_other_variant_stands_in_for_the_usual_one(hub):
    hub.repositories["a/b"] = empty("onnx/model.onnx", "onnx/model_q4.onnx")
    path = fetch_model("hf:a/b/onnx/model_q4.onnx")
    assert hub.downloads == ["onnx/model_q4.onnx"]
    hub.is_down = True
    assert fetch_model("hf:a/b/onnx/model_q4.onnx") == path
    for name in ("hf:a/b", "hf:never/fetched"):
        with pytest.raises(DeviceError, match="not whole in the hub's cache"):
            fetch_model(name)


def test_a_cache_that_another_program_filled_serves_offline(hub):
    from huggingface_hub import hf_hub_download

    hub.repositories["a/b"] = empty("net.onnx")
    path = Path(hf_hub_download("a/b", "net.onnx"))
    hub.is_down = True
    assert fetch_model("hf:a/b").samefile(path)


def test_a_new_commit_is_followed_and_an_old_one_can_be_named(hub):
    hub.repositories["a/b"] = {"model.onnx": b"old"}
    commit = fetch_model("hf:a/b").parent.name
    hub.repositories["a/b"] = {"model.onnx": b"new"}
    assert fetch_model("hf:a/b").read_bytes() == b"new"
    assert fetch_model(f"hf:a/b@{commit}").read_bytes() == b"old"


HALVES = ("encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged")
GENAI = json.dumps({"model": {"decoder": {"filename": "phi.onnx"}}}).encode()


@pytest.mark.parametrize(
    ("files", "path", "fetched"),
    [
        (
            empty(*(f"onnx/{half}{variant}.onnx" for half in HALVES for variant in ("", "_q4"))),
            "",
            ["onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"],
        ),
        (
            empty(*(f"onnx/{half}{variant}.onnx" for half in HALVES for variant in ("", "_q4"))),
            "/onnx/encoder_model_q4.onnx",
            ["onnx/decoder_model_merged_q4.onnx", "onnx/encoder_model_q4.onnx"],
        ),
        (empty(*(f"{half}.onnx" for half in HALVES[:3])), "", [f"{half}.onnx" for half in HALVES[:3]]),
        (empty(*(f"onnx/{half}.onnx" for half in HALVES[1:])), "", ["onnx/decoder_model_merged.onnx"]),
        (
            {"cpu/genai_config.json": GENAI} | empty("cpu/phi.onnx", "cpu/b.onnx", "gpu/phi.onnx"),
            "/cpu/",
            ["cpu/genai_config.json", "cpu/phi.onnx"],
        ),
    ],
)
def test_a_folder_gets_only_the_files_of_one_model(hub, files, path, fetched):
    hub.repositories["a/b"] = files
    assert local_path(f"hf:a/b{path}").exists()
    assert sorted(hub.downloads) == sorted(fetched)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hf:a/absent", "no model a/absent"),
        ("hf:a/gated", "a/gated is gated"),
        ("hf:a/two@next", "no branch, tag or commit 'next'"),
        ("hf:a/two", "hf:a/two/y.onnx"),
        ("hf:a/two/z.onnx", "no z.onnx"),
        ("hf:a/two/../x.onnx", "must be hf:OWNER/NAME"),
        ("hf:gpt2", "must be hf:OWNER/NAME"),
        ("hf:a/torch", "optimum-cli export onnx --model a/torch exported/"),
        ("hf:a/torch/model.safetensors", "[onnxruntime]' sentence-transformers"),
        ("hf:a/gguf", "optimum-cli export onnx --model a/original exported/"),
        ("hf:a/text", "a/text has no ONNX file"),
    ],
)
def test_what_cannot_be_fetched_is_explained(hub, name, words):
    hub.repositories = {
        "a/gated": empty("model.onnx"),
        "a/two": empty("x.onnx", "y.onnx", "config.json"),
        "a/torch": empty("model.safetensors", "config.json", "modules.json"),
        "a/gguf": empty("q4.gguf"),
        "a/text": empty("README.md"),
    }
    hub.gated, hub.cards = {"a/gated"}, {"a/gguf": {"cardData": {"base_model": ["a/original"]}}}
    assert_refused(clinfer("inspect", name), words)
    assert not hub.downloads


def test_nothing_without_the_prefix_reaches_the_hub(hub):
    hub.repositories["a/b"] = empty("model.onnx")
    for name in ("a/b", "./hf:a/b"):
        assert_refused(clinfer("run", name), "does not exist")
        assert_refused(clinfer("generate", name, "Hello"), "does not exist")
    with pytest.raises(ModelError):
        package.InferenceSession(Path("hf:a/b"))
    assert not hub.requests


@pytest.mark.posix
def test_external_data_is_found_in_a_cache_with_shared_blobs(tmp_path):
    snapshot = tmp_path / "hub/models--a--b/snapshots/1"
    snapshot.mkdir(parents=True)
    for name, prefix, content in zip(("m.onnx", "data"), ("0a", "ff"), digits_with_data(tmp_path, "data")):
        (blob := tmp_path / "hub/blobs" / prefix / name).parent.mkdir(parents=True)
        blob.write_bytes(content)
        os.symlink(blob, snapshot / name)
    assert_refused(clinfer("inspect", snapshot, "--no-cache"), "outside the model's folder")
    (tmp_path / "hub/blobs/.huggingface-shared-blobs").touch()
    succeed("inspect", snapshot, "--no-cache")


def test_weights_in_another_format_get_the_export_command(tmp_path):
    (folder := tmp_path / "my model").mkdir()
    (folder / "q4.gguf").write_bytes(b"GGUF\x03" + bytes(50))
    for given in (folder, folder / "q4.gguf"):
        assert_refused(clinfer("run", given), "GGUF", "optimum-cli export onnx --model OWNER/NAME")
    (folder / "model.safetensors").write_bytes(SAFETENSORS)
    (folder / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    for given in (folder, folder / "model.safetensors"):
        wanted = f"--model '{folder}' --task text-generation-with-past exported/"
        assert_refused(clinfer("generate", given, "Hello"), "safetensors", wanted)
