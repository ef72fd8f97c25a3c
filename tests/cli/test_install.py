"""Installs clinfer as a user would, in fresh environments away from the checkout, with no system driver."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from http.client import HTTPConnection

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

from clinfer.engine import builtin
from tests.support.commands import DIGITS, ROOT, assert_near, digit_pictures, digit_scores
from tests.support.decoders import byte_tokenizer, decoder_folder, write_json
from tests.support.encoder_decoders import whisper_folder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"),
        reason="the embedded PoCL exists only there",
    ),
]


def call(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    # By way of the source archive, which must therefore be complete too.
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT)
    return next((folder / "dist").glob("*.whl")).as_uri()


def git_url(_):
    return f"git+{ROOT.as_uri()}".replace("://", "://localhost", 1)  # older pips want a host


PROGRAM = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("resnet/model.onnx", providers=["CPUExecutionProvider"])
print(session.run(None, {"pixel_values": numpy.ones((1, 3, 224, 224), "f")})[0].shape)
"""


def _snapshot(hub, name):
    """Where the hub's cache would hold a model of Xenova's."""
    for part in ("refs", "snapshots"):
        (hub / f"models--Xenova--{name}" / part).mkdir(parents=True)
    (hub / f"models--Xenova--{name}/refs/main").write_text("0")
    return hub / f"models--Xenova--{name}/snapshots/0"


def ask_a_server(command, body, **options):
    line, pipes = command.partition("&")[0].split(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*line, "--port", "0"], text=True, **pipes, **options) as server:
        try:
            address = next(re.search(r"127.0.0.1:\d+", x)[0] for x in server.stdout if "listening on" in x)
            (connection := HTTPConnection(address)).request("POST", "/v1/chat/completions", body)
            assert json.load(connection.getresponse())["choices"][0]["finish_reason"]
        finally:
            server.terminate()


def follow_the_readme(folder, environment):
    """Runs its examples as they are written, with stand-ins for the files that they download."""
    for name in ("resnet", "photos", "models"):
        (folder / name).mkdir()
    shutil.copy(ROOT / "models" / "digit.npy", folder / "models")
    classifier = onnx.load_from_string(builtin.build("resnet18"))
    classifier.graph.input[0].name = classifier.graph.node[0].input[0] = "pixel_values"
    onnx.save(classifier, folder / "resnet" / "model.onnx")
    write_json(folder / "resnet", config={"id2label": {index: f"class {index}" for index in range(1000)}})
    encoder, whisper = (_snapshot(folder / "hub", name) for name in ("all-MiniLM-L6-v2", "whisper-tiny"))
    encoder.mkdir()
    (encoder / "model.onnx").write_bytes(builtin.build("encoder"))
    write_json(encoder, tokenizer=byte_tokenizer())
    whisper_folder(whisper)
    soundfile.write(folder / "hello.wav", np.random.default_rng(0).uniform(-0.3, 0.3, 16000), 16000)
    environment = environment | {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    x, y = load_iris(return_X_y=True)
    forest = to_onnx(RandomForestClassifier(3).fit(x, y), x[:1].astype("f"))
    (folder / "forest.onnx").write_bytes(forest.SerializeToString())
    np.savetxt(folder / "iris.csv", x, "%g", ",")
    (folder / "piper").write_text(PROGRAM)
    for index, name in enumerate(("cat.jpg", "photos/a.jpg", "photos/b.jpg")):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (300, 400, 3), np.uint8)).save(
            folder / name
        )
    decoder_folder(folder / "smollm2")
    readme, away = (ROOT / "README.md").read_text("utf-8"), {"cwd": folder, "env": environment}
    commands = re.findall(r"^clinfer .*", readme, re.M)
    assert {"run", "embed", "generate", "exec", "transcribe"} <= {command.split()[1] for command in commands}
    for command in commands:
        if command.startswith("clinfer serve"):
            ask_a_server(command, re.search(r"^curl .* -d '(.*)'", readme, re.M)[1], **away)
        else:
            call("sh", "-c", command, **away)
    for script in re.findall(r"```python\n(.*?)```", readme, re.S):
        assert call("python", "-c", script, **away)


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_works(source, tmp_path):
    (tmp_path / "no drivers").mkdir()
    theirs = ("CLINFER_", "OCL_ICD_", "OPENCL_", "POCL_", "PYTHON")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    environment |= {
        "OCL_ICD_VENDORS": str(tmp_path / "no drivers"),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    programs, away = tmp_path / "venv" / "bin", {"cwd": tmp_path, "env": environment}
    call(sys.executable, "-m", "venv", programs.parent)
    call(
        programs / "pip",
        "install",
        f"clinfer[serve,hub] @ {source(tmp_path)}",
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": ""},
    )

    def clinfer(*arguments):
        return call(programs / "clinfer", *arguments, **away)

    assert call(programs / "python", "-c", "import clinfer; print(clinfer.__file__)", **away).startswith(
        str(tmp_path)
    )
    (device,) = json.loads(clinfer("devices", "--json"))["devices"]
    assert device["platform"] == "Portable Computing Language"

    follow_the_readme(tmp_path, environment | {"PATH": f"{programs}:{environment['PATH']}"})
    shutil.copy(DIGITS, tmp_path / "model.onnx")
    np.save(tmp_path / "input.npy", pictures := digit_pictures(3))
    assert "probabilities  [3, 10]" in clinfer("run", "model.onnx", "input.npy")
    clinfer("run", "model.onnx", "input.npy", "-o", "output.npy")
    assert_near(np.load(tmp_path / "output.npy"), digit_scores(pictures))

    clinfer("cache", "warm")
    assert json.loads(clinfer("run", "resnet18", "--json"))["programs_compiled"] == 0
    for mem in ("buffer", "image"):
        rows = json.loads(clinfer("bench", "--mem", mem, "--json"))["results"]
        assert rows and all(row["mem"] == mem and row["median_ms"] > 0 for row in rows)
