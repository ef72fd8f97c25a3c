import numpy as np
import onnx
import pytest

from clinfer.tools.verify import references
from clinfer.tools.verify.same_signs import give_same_signs
from tests.support.graphs import STORAGES, Const, Net, assert_matches, single
from tests.support.instrumented import Command, fits_terminal, named, plant, save, three_convolutions
from tests.support.low_bit import n_bits

MIDDLE = "node_conv2_0"


@pytest.fixture
def cli():
    return Command()


@pytest.fixture
def files(tmp_path):
    return save(three_convolutions(), tmp_path)


def is_middle(layer, context):
    return layer.name == MIDDLE


@pytest.mark.parametrize("against", ["onnxruntime", "onnx", "image", "precision=fp16"])
def test_a_right_model_passes(cli, files, against):
    status, report = cli.json("verify", *files, "--against", against)
    assert (status, report["agrees"], report["departure"]) == (0, True, None)
    assert report["outputs"][0]["max_error"] < (0.05 if "fp16" in against else 1e-4)


def test_without_onnxruntime_the_reference_is_onnx(cli, files, monkeypatch):
    find_spec = references.importlib.util.find_spec
    monkeypatch.setattr(
        references.importlib.util,
        "find_spec",
        lambda name: None if name == "onnxruntime" else find_spec(name),
    )
    assert cli.json("verify", *files)[1]["against"] == "onnx"
    assert cli("verify", *files, "--against", "onnxruntime")[0] == 2


@pytest.mark.parametrize("mem", STORAGES)
def test_a_wrong_value_in_a_middle_layer_is_found(cli, files, monkeypatch, mem):
    plant(monkeypatch, is_middle)
    status, report = cli.json("verify", *files, "--mem", mem, "--no-cache")
    departure = report["departure"]
    assert (status, departure["nodes"], departure["storage"]) == (1, [MIDDLE, "node_relu3_0"], mem)
    assert (departure["comparison"]["name"], departure["comparison"]["differing"]) == ("relu3_0", 1)
    assert departure["comparison"]["max_error"] == pytest.approx(50, rel=1e-4)
    assert departure["against"] == "onnxruntime"


def test_a_nan_is_a_mismatch_whatever_the_tolerance(cli, files, monkeypatch):
    plant(monkeypatch, lambda layer, _: layer.name == "node_conv4_0", np.nan)
    status, text = cli("verify", *files, "--no-cache", "--rtol", "1e9")
    assert status == 1 and fits_terminal(text)
    assert "node 'node_conv4_0'" in text and "NaN" in text and "expected" in text


def test_an_error_that_leaps_is_blamed_before_one_that_creeps(cli, files, monkeypatch):
    arguments = ("verify", *files, "--no-cache", "--rtol", "0.01")
    plant(monkeypatch, lambda layer, _: layer.name == "node_conv0_0" and layer.kind == "Conv", 0.006)
    plant(monkeypatch, is_middle, 0.03)
    plant(monkeypatch, lambda layer, _: layer.name == "node_conv4_0", 0.05)
    departure = cli.json(*arguments)[1]["departure"]
    assert (departure["node"], departure["gradual"]) == (MIDDLE, True)
    plant(monkeypatch, lambda layer, _: layer.name == "node_conv4_0")
    departure = cli.json(*arguments)[1]["departure"]
    assert (departure["node"], departure["gradual"]) == ("node_conv4_0", False)


def test_one_setup_is_the_reference_for_another(cli, files, monkeypatch):
    plant(monkeypatch, lambda layer, context: layer.name == MIDDLE and context.mem == "image")
    status, report = cli.json("verify", *files, "--mem", "image", "--against", "buffer", "--no-cache")
    assert (status, report["departure"]["node"]) == (1, MIDDLE)
    assert report["departure"]["against"] == "clinfer with buffer"


def test_a_layer_with_no_onnx_tensor_is_checked_by_numpy(cli, files, monkeypatch):
    plant(monkeypatch, lambda layer, _: layer.name == "node_conv0_0" and layer.kind == "Map")
    departure = cli.json("verify", *files, "--no-cache")[1]["departure"]
    assert (departure["layer"], departure["against"][:5]) == (0, "NumPy")


@pytest.mark.filterwarnings("ignore:.*overflows fp16")
def test_the_layers_that_overflow_are_named(cli, tmp_path):
    files = save(three_convolutions(gains=(100, 3000, 1e-3)), tmp_path)
    status, report = cli.json("verify", *files, "--precision", "fp16")
    assert (status, report["keep_fp32"]) == (0, [MIDDLE])
    assert f"overflow fp16: {MIDDLE}" in cli("verify", *files, "--precision", "fp16")[1]


def test_what_run_saves_is_accepted(cli, files, tmp_path):
    for name in ("out.npz", "out.npy"):
        assert cli("run", *files, "-o", tmp_path / name)[0] == 0
        assert cli("verify", *files, "--expect", tmp_path / name)[0] == 0
    np.save(tmp_path / "out.npy", np.load(tmp_path / "out.npy") + 1)
    status, text = cli("verify", *files, "--expect", tmp_path / "out.npy")
    assert status == 1 and "every layer agrees with onnxruntime" in text


def test_inner_tensors_in_the_expected_file_locate_a_departure(cli, files, tmp_path):
    names = ("relu1_0", "relu3_0", "relu5_0")
    arrays = three_convolutions(gains=(1, 2, 1)).run_onnxruntime(*names)
    np.savez(tmp_path / "other.npz", **dict(zip(names, arrays)))
    status, report = cli.json("verify", *files, "--expect", tmp_path / "other.npz")
    assert (status, report["departure"]["node"]) == (1, MIDDLE)


def test_a_fault_after_a_shape_that_depends_on_data_is_found(cli, tmp_path, monkeypatch):
    net, x = Net(), np.random.default_rng(1).standard_normal(600).astype(np.float32)
    x = net.name(x)
    kept = net.op("Compress", x, net.op("Greater", x, Const(0, np.float32)))
    net.op("Softmax", net.op("CumSum", net.op("Tanh", kept), Const(0, np.int64)))
    files = save(named(net), tmp_path)
    assert cli("verify", *files)[0] == 0
    plant(monkeypatch, lambda layer, _: layer.kind == "Normalize")
    status, report = cli.json("verify", *files, "--no-cache")
    assert (status, report["departure"]["ops"][0]) == (1, "Softmax")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--against", "torch"], "--against takes"),
        (["--against", "fp32"], "could not fail"),
        (["--against", "mem=tape"], "mem must be"),
        (["--rtol", "nan"], "finite"),
        (["--expect", "inputs.npz"], "none of the model's outputs|no tensor"),
        (["--expect", "inputs.npz", "--against", "onnx"], "not both"),
    ],
)
def test_a_comparison_that_means_nothing_is_refused(cli, files, monkeypatch, arguments, message):
    monkeypatch.chdir(files[0].parent)
    assert cli("verify", *files, *arguments)[0] == 2
    assert any(part in cli.errors for part in message.split("|"))


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"])
def test_onnxruntime_is_exact_for_bytes_of_mixed_signs(op, left, right):
    rng = np.random.default_rng(0)
    shapes = [(1, 32, 6, 6), (16, 32, 3, 3)] if "Conv" in op else [(9, 150), (150, 21)]
    x, weight = (rng.integers(0, 256, s, np.uint8).view(dtype) for s, dtype in zip(shapes, (left, right)))
    if "Integer" in op:
        net = single(op, x, Const(weight))
    else:
        zero, fine, coarse = Const(np.array(9, left)), Const(np.float32(2**-7)), Const(np.float32(0.5))
        net = single(op, x, fine, zero, Const(weight), fine, Const(np.array(5, right)), coarse, zero)
    actual, expected = (
        references.run_reference(name, net.model(), net.feeds, net.nodes[-1].output).popitem()[1]
        for name in references.REFERENCES
    )
    np.testing.assert_array_equal(actual, expected)


def test_onnxruntime_may_not_round_activations():
    net, rng = Net(), np.random.default_rng(0)
    y = n_bits(net, rng, rng.standard_normal((3, 64), np.float32), 64, 16, accuracy_level=4)
    found = references.run_reference("onnxruntime", net.model(), net.feeds, [y])
    assert_matches([found[y]], net.run_numpy())


def test_a_product_in_a_branch_gets_bytes_of_one_sign():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        m (float[2, 2] x, bool which) => (int32[2, 1] y) <int8[2, 1] w = {127, -128}> {
            a = Cast<to = 2>(x)
            y = If(which) <
                then_branch = yes () => (int32[2, 1] p) { p = MatMulInteger(a, w) },
                else_branch = no () => (int32[2, 1] q) { q = Constant<value = int32[2, 1] {0, 0}>() }
            >
        }""")
    give_same_signs(model)
    branch = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.node[1].attribute[0].g
    types = {value.name: value.type.tensor_type.elem_type for value in branch.value_info}
    assert types[branch.node[-1].input[1]] == onnx.TensorProto.UINT8
    feeds = {"x": np.float32([[255, 1], [3, 200]]), "which": np.array(True)}
    found = references.run_reference("onnxruntime", model.SerializeToString(), feeds, ["y"])
    assert found["y"].tolist() == [[255 * 127 - 128], [3 * 127 - 200 * 128]]


@pytest.mark.parametrize(
    ("steps", "faulty", "node", "tie"),
    [
        (1, False, "node_quantizelinear0_0", True),
        (2, False, "node_quantizelinear0_0", False),
        (1, True, None, False),
    ],
)
def test_a_rounding_tie_is_named_and_hides_no_later_fault(
    cli, tmp_path, monkeypatch, steps, faulty, node, tie
):
    net, rng = Net(), np.random.default_rng(0)
    x, weight = rng.integers(0, 99, (12, 20)).astype(np.float32), rng.integers(1, 99, (20, 16), np.uint8)
    levels = net.op("QuantizeLinear", x, Const(np.float32(1)), Const(np.uint8(3)))
    sums = net.op("MatMulInteger", levels, Const(weight))
    result = net.op("Cast", sums, to=onnx.TensorProto.FLOAT)
    files = save(named(net), tmp_path)
    theirs = x.astype(np.uint8) + 3
    theirs[4, 7] += steps
    np.savez(tmp_path / "expected.npz", **{levels: theirs, result: theirs.astype(np.float32) @ weight})
    if faulty:
        plant(monkeypatch, lambda layer, _: layer.output.dtype == np.float32, 1e4)
    status, report = cli.json("verify", *files, "--expect", tmp_path / "expected.npz", "--no-cache")
    found = report["departure"]
    assert (status, found["tie"]) == (1, tie)
    assert (node or f"node_{result}") in found["nodes"]


@pytest.fixture
def knife_edge(tmp_path):
    """Another exponential's last bits fall on the other side of a few ties, which the sine magnifies."""
    net, rng = Net(), np.random.default_rng(0)
    x = np.log(rng.uniform(398, 402, (200, 400))).astype(np.float32)
    near_zero = net.op("Sub", net.op("Exp", x), Const(np.float32(400)))
    levels = net.op("QuantizeLinear", near_zero, Const(np.float32(0.02)), Const(np.uint8(128)))
    sums = net.op("MatMulInteger", levels, Const(rng.integers(1, 99, (400, 16), np.uint8)))
    net.op("Sin", net.op("Cast", sums, to=onnx.TensorProto.FLOAT))
    return save(named(net), tmp_path)


def test_ties_alone_pass_and_a_fault_among_them_does_not(cli, knife_edge, monkeypatch):
    status, report = cli.json("verify", *knife_edge, "--no-cache")
    assert (status, report["is_only_rounding"], report["outputs"][0]["agrees"]) == (0, True, False)
    assert 0 < report["ties"]["rounded_otherwise"] < 80
    assert cli.json("verify", *knife_edge, "--no-cache", "--rtol", "0.001")[0] == 1
    plant(monkeypatch, lambda layer, _: layer.output.dtype == np.float32 and layer.output.cols == 16, 0.5)
    status, report = cli.json("verify", *knife_edge, "--no-cache")
    assert status == 1 and report["ties"]["fault"]
