"""Which files a command reads, for its stamps and for its refusal to overwrite them."""

import hashlib
from pathlib import Path

import numpy as np
import onnx
import pytest

from clinfer.files.inputs import named_readings, split_named
from clinfer.loader import load_graph
from clinfer.tools.jobs.stamps import model_digest
from tests.support.commands import assert_refused, clinfer
from tests.support.graphs import Const, single

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def linked_model(tmp_path):
    """As in a hub's cache, the model and its data are links into one other folder."""
    (tmp_path / "blobs").mkdir()
    model = onnx.load_from_string(single("Add", X, Const(2 * X)).model())
    onnx.save(
        model, tmp_path / "blobs/m.onnx", save_as_external_data=True, location="w.npy", size_threshold=0
    )
    for name in ("m.onnx", "w.npy"):
        (tmp_path / name).symlink_to(tmp_path / "blobs" / name)
    return tmp_path / "m.onnx"


def test_the_stamped_digest_is_of_the_model_and_then_its_data(linked_model):
    expected = hashlib.sha256(linked_model.read_bytes() + (2 * X).tobytes()).hexdigest()
    assert model_digest(linked_model, load_graph(linked_model)) == expected


@pytest.mark.parametrize("output", ["w.npy", "blobs/w.npy"])
def test_no_output_replaces_external_data(linked_model, tmp_path, output):
    assert_refused(clinfer("run", linked_model, "-o", tmp_path / output), "would overwrite")


def test_both_sides_of_a_named_input_may_hold_an_equals_sign():
    assert named_readings("a=b=~/c") == {"a": Path("b=~/c"), "a=b": Path.home() / "c"}
    assert split_named(["a=b=c", "a=d=c"], ["a", "a=b"]) == [("a=b", Path("c")), ("a", Path("d=c"))]
