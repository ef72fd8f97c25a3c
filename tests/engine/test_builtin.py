"""The built-in models, judged by onnx's checker and ONNX Runtime."""

import functools
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from clinfer.engine import builtin
from clinfer.errors import ModelError
from clinfer.resources import PACKAGE, resource_folder

MODELS = resource_folder("models")
SEEDED = [name for name in builtin.NAMES if name != "digits"]


def feeds(name, batch, tokens=19):
    rng = np.random.default_rng(0)
    if name == "encoder":
        ids = rng.integers(1, 8192, (batch, tokens))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if name == "digits":
        return {"image": rng.random((batch, 1, 8, 8), dtype=np.float32)}
    return {"input": rng.standard_normal((batch, 3, 224, 224), dtype=np.float32)}


def runner(model):
    return functools.partial(onnxruntime.InferenceSession(model).run, None)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def python(code, folder=PACKAGE.parent):
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).split()


@pytest.mark.parametrize("name", builtin.NAMES)
def test_is_valid_and_deterministic(name):
    model = builtin.build(name)
    onnx.checker.check_model(model, full_check=True)
    is_repeatable = builtin.build(name) == model  # spares pytest a diff of 100 MB
    assert is_repeatable


@pytest.mark.parametrize("name", builtin.NAMES)
def test_each_sample_gets_its_own_output_at_any_batch(name):
    run, pair = runner(builtin.build(name)), feeds(name, batch=2)
    (both,) = run(pair)
    (second,) = run({key: value[1:] for key, value in pair.items()})
    assert 0.05 < rms(both) < 3
    assert rms(both[0] - both[1]) > 0.1 * rms(both)
    np.testing.assert_allclose(second, both[1:], atol=1e-4)


@pytest.mark.parametrize("name", SEEDED)
def test_activations_stay_near_one_through_the_depth(name):
    model = onnx.load_from_string(builtin.build(name))
    for node in model.graph.node[:-1]:
        if node.op_type in ("BatchNormalization", "LayerNormalization", "Relu", "Clip", "MatMul"):
            model.graph.output.add(name=node.output[0])
    sizes = [rms(tensor) for tensor in runner(model.SerializeToString())(feeds(name, batch=1))]
    assert len(sizes) > 30
    assert min(sizes) > 0.1
    assert max(sizes) < (12 if name == "encoder" else 2)  # unscaled attention scores are near 8


@pytest.mark.parametrize(
    ("name", "torchvision_parameters"),
    [("resnet18", 11_689_512), ("resnet50", 25_557_032), ("mobilenetv2", 3_504_872)],
)
def test_classifiers_have_the_standard_architecture(name, torchvision_parameters):
    graph = onnx.load_from_string(builtin.build(name)).graph
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in graph.initializer}
    layers = [node for node in graph.node if node.op_type in ("Conv", "BatchNormalization", "Gemm")]
    assert sum(sizes[learned] for node in layers for learned in node.input[1:3]) == torchvision_parameters


def test_encoder_ignores_masked_tokens():
    run, padded = runner(builtin.build("encoder")), feeds("encoder", batch=1, tokens=512)
    (short,) = run({key: value[:, :7] for key, value in padded.items()})
    assert rms(run(padded)[0][:, :7] - short) > 0.1
    padded["attention_mask"][:, 7:] = 0
    np.testing.assert_allclose(run(padded)[0][:, :7], short, atol=1e-4)


def test_digits_reads_its_sample():
    (probabilities,) = runner(builtin.build("digits"))({"image": np.load(MODELS / "digit.npy")})
    assert probabilities[0, 2] > 0.9
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)


def test_quick_set_is_built_in():
    assert set() < set(builtin.QUICK) < set(builtin.NAMES)


@pytest.mark.parametrize("function", [builtin.build, builtin.fingerprint])
def test_unknown_name_lists_the_known_ones(function):
    with pytest.raises(ModelError, match=r"'resnet19'.*resnet18"):
        function("resnet19")


def test_fingerprints_differ_and_need_no_onnx():
    *fingerprints, has_onnx = python(
        "import sys; from clinfer.engine import builtin;"
        "print(*map(builtin.fingerprint, builtin.NAMES), 'onnx' in sys.modules)"
    )
    assert fingerprints == [builtin.fingerprint(name) for name in builtin.NAMES]
    assert len(set(fingerprints)) == len(builtin.NAMES)
    assert has_onnx == "False"


@pytest.mark.parametrize(
    ("file", "affected"),
    [
        ("graph.py", set(SEEDED)),
        ("vision.py", {"mobilenetv2", "resnet18", "resnet50"}),
        ("text.py", {"encoder"}),
        ("digits.onnx", {"digits"}),
    ],
)
def test_fingerprint_follows_the_defining_files(file, affected, tmp_path, monkeypatch):
    before = {name: builtin.fingerprint(name) for name in builtin.NAMES}
    copy = shutil.copytree(MODELS, tmp_path / "models")
    (copy / file).write_bytes((copy / file).read_bytes() + b"\n")
    monkeypatch.setattr(builtin, "resource_folder", lambda _: copy)
    assert {name for name in before if builtin.fingerprint(name) != before[name]} == affected


def test_builds_when_models_lie_inside_the_package(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "clinfer")
    shutil.copytree(MODELS, tmp_path / "clinfer" / "models", dirs_exist_ok=True)
    size, location = python(
        "import sys; from clinfer.engine import builtin;"
        "print(len(builtin.build('encoder')), sys.modules['clinfer.models.text'].__file__)",
        tmp_path,
    )
    assert int(size) == len(builtin.build("encoder"))
    assert location.startswith(str(tmp_path))
