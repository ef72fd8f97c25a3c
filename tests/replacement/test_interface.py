"""The replacement beside the installed ONNX Runtime: its names, and what the same calls give."""

import inspect
import json
import queue
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as real
import pytest

import clinfer
from clinfer import ClinferError
from clinfer.replacement import failures, functions, install
from clinfer.replacement import interface as ours
from clinfer.runtime.devices import all_devices, choose_device
from tests.support.commands import DIGITS, ROOT, assert_near, digit_pictures, digit_scores, save_model

PICTURES = digit_pictures(3)
FEEDS = {"image": PICTURES}
both = pytest.mark.parametrize("runtime", [real, ours], ids=["real", "ours"])


def is_left_out(name):
    section = (ROOT / "docs" / "exec.md").read_text("utf-8").partition("## Left out")[2]
    return any(re.fullmatch(x.replace("*", r"\w*"), name) for x in re.findall(r"`([\w*.]+)`", section))


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


def signature_faults(name, theirs, mine):
    if not inspect.isfunction(getattr(theirs, "__func__", theirs)):  # compiled, and called by position
        return []
    wanted, offered = (inspect.signature(x).parameters for x in (theirs, mine))
    if any(x.kind == x.VAR_POSITIONAL for x in offered.values()):
        return []
    is_same = list(wanted) == list(offered)[: len(wanted)] and all(
        offered[x.name].default is not x.empty for x in wanted.values() if x.default is not x.empty
    )
    return [] if is_same else [f"{name}({', '.join(wanted)})"]


def class_faults(name, theirs, mine):
    if hasattr(theirs, "__members__"):
        members = [{key: int(x) for key, x in kind.__members__.items()} for kind in (theirs, mine)]
        return [name] * (members[0] != members[1])
    fields, faults = getattr(mine, "__dataclass_fields__", ()), []
    for member in public(theirs) + ["__init__"] * (name in ("InferenceSession", "IOBinding")):
        if hasattr(mine, member):
            faults += signature_faults(f"{name}.{member}", getattr(theirs, member), getattr(mine, member))
        elif member not in fields and not is_left_out(f"{name}.{member}"):
            faults.append(f"{name}.{member}")
    return faults


def test_every_public_name_is_here_or_listed_as_left_out():
    faults = []
    for name in public(real):
        theirs, mine = getattr(real, name), getattr(ours, name, None)
        if mine is None:
            faults += [name] * (callable(theirs) and not is_left_out(name))
        else:
            faults += (class_faults if inspect.isclass(theirs) else signature_faults)(name, theirs, mine)
    compiled = vars(real.capi.onnxruntime_pybind11_state).items()
    errors = [name for name, x in compiled if inspect.isclass(x) and issubclass(x, Exception)]
    assert faults + [name for name in errors if name not in failures.__all__] == []


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_defaults(name):
    theirs, mine = getattr(real, name)(), getattr(ours, name)()
    for key in (key for key in public(theirs) if not callable(getattr(theirs, key))):
        wanted = getattr(theirs, key)
        assert getattr(mine, key) == getattr(wanted, "value", wanted), key


def test_the_distribution_has_the_modules_version():
    metadata = Path(install.FOLDER, f"onnxruntime-{functions.INTERFACE_VERSION}.dist-info", "METADATA")
    assert f"Version: {functions.INTERFACE_VERSION}\n" in metadata.read_text()


def opened(runtime, model=DIGITS, prepare=lambda options: None, **settings):
    options = runtime.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    prepare(options)
    return runtime.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=["Any"])


@pytest.fixture
def scaling(tmp_path):
    ports = {"x": ("f4", ["n"]), "by": ("f4", [])}, {"y": ("f4", ["n"])}
    nodes = [("Mul", ["x", "by"], "t"), ("Add", ["t", "shift"], "y")]
    return save_model(tmp_path / "m.onnx", nodes, *ports, shift=np.float32([1]))


@both
def test_feeds_and_errors(runtime, scaling, tmp_path):
    errors = failures if runtime is ours else real.capi.onnxruntime_pybind11_state
    session, two = opened(runtime, scaling), np.float32([2])
    assert session.get_inputs()[1].shape == []
    for by in (two, two.reshape(())):
        assert session.run(["y"], {"x": [1, 2], "by": by})[0].tolist() == [3, 5]
    with pytest.raises(ValueError, match="by"):
        session.run(None, {"x": two})
    for names, feeds in (["z"], {}), (None, {"z": two}), (None, {"x": np.float64([2])}):
        with pytest.raises(errors.InvalidArgument):
            session.run(names, {"x": two, "by": two} | feeds)
    (options := runtime.RunOptions()).add_run_config_entry("any", "thing")
    options.terminate = True
    with pytest.raises(errors.Fail):
        session.run(None, {"x": two, "by": two}, options)
    with pytest.raises(errors.NoSuchFile):
        runtime.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        runtime.InferenceSession(b"not a model")


@both
@pytest.mark.parametrize("way", ["name", "denotation"])
def test_a_free_dimension_is_overridden(runtime, way, scaling):
    model = onnx.load(scaling)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "n"
    session = opened(
        runtime,
        model.SerializeToString(),
        lambda x: getattr(x, f"add_free_dimension_override_by_{way}")("n", 2),
    )
    assert session.get_inputs()[0].shape == [2]
    with pytest.raises(Exception, match="x") as caught:
        session.run(None, {"x": [1, 2, 3], "by": [2]})
    assert type(caught.value).__name__ == "InvalidArgument"


@both
def test_an_initializer_is_replaced_and_an_optimised_model_saved(runtime, scaling, tmp_path):
    shift, feeds = runtime.OrtValue.ortvalue_from_numpy(np.float32([10])), {"x": [1], "by": [2]}
    assert opened(runtime, scaling, lambda x: x.add_initializer("shift", shift)).run(None, feeds)[0] == [12]
    opened(runtime, scaling, optimized_model_filepath=str(tmp_path / "saved.onnx"))
    assert opened(runtime, tmp_path / "saved.onnx").run(None, feeds)[0] == [3]


@both
def test_binding_addresses_on_the_host(runtime):
    session, scores = opened(runtime), np.zeros((3, 10), np.float32)
    binding = runtime.IOBinding(session)
    binding.bind_input("image", "cpu", 0, np.float32, PICTURES.shape, PICTURES.ctypes.data)
    binding.bind_output("probabilities", "cpu", 0, np.float32, scores.shape, scores.ctypes.data)
    session.run_with_iobinding(binding)
    assert_near(scores, digit_scores(PICTURES))
    (value,) = session.run_with_ort_values(None, {"image": runtime.OrtValue.ortvalue_from_numpy(PICTURES)})
    assert value.device_name() == "cpu" and value.data_ptr()
    assert_near(np.from_dlpack(value), scores)


@both
def test_profiling(runtime, tmp_path):
    session = opened(runtime, enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    for _ in range(2):
        session.run(None, FEEDS)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events].count("model_run") == 2
    assert any("Conv" in event["args"]["op_name"] for event in events if event["cat"] == "Node")


def test_threads_limit_a_cpu_device(monkeypatch):
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    if not any(device.info.is_cpu for device in all_devices()):
        pytest.skip("needs a CPU device")
    session = opened(ours, intra_op_num_threads=1)
    assert session._sess.model.engine.device.handle.max_compute_units == 1
    for _ in range(4):
        assert_near(session.run(None, FEEDS)[0], digit_scores(PICTURES))
    assert opened(ours, intra_op_num_threads=10**4)._sess.model.engine.device is choose_device()


def test_a_seed_repeats_the_draws(tmp_path, monkeypatch):
    port = ("f4", [9])
    model = save_model(tmp_path / "m.onnx", [("RandomNormalLike", ["x"], "y")], {"x": port}, {"y": port})
    monkeypatch.setattr(functions.shared, "seed", None)

    def draws(seed):
        ours.set_seed(seed)
        session = opened(ours, model)
        return [session.run(None, {"x": [0] * 9})[0].tolist() for _ in range(2)]

    assert draws(1) == (first := draws(1)) != draws(2) and first[0] != first[1]


def test_what_cannot_work_is_refused():
    with pytest.raises(ClinferError, match="no custom operator libraries"):
        ours.SessionOptions().register_custom_ops_library("libops.so")
    with pytest.raises(ClinferError, match="'cuda'"):
        ours.OrtValue.ortvalue_from_numpy(PICTURES, "cuda")


def parsed(text):
    header = '<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]> g '
    return onnx.parser.parse_model(header + text).SerializeToString()


@pytest.mark.parametrize(
    "text",
    [
        "(float[n, 3] x) => (float[] y) { y = Relu(x) }",
        "(float[n, 3] x) => (float[a, b] y) { y = Relu(x) }",
        "(float[-1, 3] x) => (float[-1, -1] y) { y = Relu(x) }",
        "(float[n, 3] x) => (int64[] y) { y = NonZero(x) }",
        "(float[n, 3] x) => (float[] y) { y = com.microsoft.Gelu(x) }",
        "(float[n, 3] x) => (float[a, b] y) { s = Shape(x) y = Reshape(x, s) }",
        "(float[2, 3] x) => (float[] y) { s = Shape(x) y = Reshape(x, s) }",
        "(float[fixed, 3] x) => (float[a, b] y) { y = Concat<axis = 0>(x, x) }",
        "(float[n, 3] x) => (float[] y) <float[3, 400] w = {" + "1, " * 1199 + "1}> { y = MatMul(x, w) }",
    ],
    ids=range(9),
)
def test_the_shapes_of_outputs_are_inferred_once(text, monkeypatch):
    def described(runtime):
        options = runtime.SessionOptions()
        options.add_free_dimension_override_by_name("fixed", 4)
        return str(runtime.InferenceSession(parsed(text), options).get_outputs()[0])

    assert described(ours) == described(real)
    monkeypatch.delattr(onnx.shape_inference, "infer_shapes")
    assert described(ours) == described(real)


NEGATION = parsed("(float[n] x) => (float[n] y) { y = Neg(x) }")
X = np.array([1.5, -2, 1e30], np.float32)


@both
def test_a_bound_output_is_overwritten_until_it_is_bound_anew(runtime):
    session = runtime.InferenceSession(NEGATION)
    binding, values = session.io_binding(), []
    for scale, binds_anew in [(1, True), (2, False), (4, True)]:
        binding.bind_cpu_input("x", X * scale)
        if binds_anew:
            binding.bind_output("y")
        session.run_with_iobinding(binding)
        values += [binding.get_outputs()[0].numpy(), *binding.copy_outputs_to_cpu()]
    np.testing.assert_array_equal(values, [-X * scale for scale in (2, 1, 2, 2, 4, 4)])


@both
def test_terminate_and_other_faults_reach_the_callback(runtime):
    options, stop, answers = runtime.SessionOptions(), runtime.RunOptions(), queue.Queue()
    options.intra_op_num_threads, stop.terminate = 2, True
    session = runtime.InferenceSession(NEGATION, options)
    for x, given, words in [
        (X, stop, "Exiting due to terminate flag being set"),
        (X.astype("d"), None, "type"),
    ]:
        session.run_async(None, {"x": x}, lambda *answer: answers.put(answer), 7, given)
        outputs, data, error = answers.get(timeout=60)
        assert (outputs, data) == ([], 7) and words in error
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    with pytest.raises(RuntimeError, match="terminate flag"):
        session.run_with_iobinding(binding, stop)


def test_a_subclass_may_take_any_private_name_that_onnx_runtime_leaves_free():
    sessions = [runtime.InferenceSession(NEGATION) for runtime in (real, ours)]
    values = [runtime.OrtValue.ortvalue_from_numpy(X) for runtime in (real, ours)]
    options = [(real.SessionOptions(), ours.SessionOptions()), (real.RunOptions(), ours.RunOptions())]
    for theirs, mine in (sessions, [session.io_binding() for session in sessions], values, *options):
        assert {name for name in dir(mine) if re.match("_[a-z]", name)} <= {*dir(theirs)}


def test_both_faces_share_the_option_classes():
    for name in ("SessionOptions", "RunOptions", "GraphOptimizationLevel", "ExecutionMode"):
        assert getattr(clinfer, name) is getattr(ours, name)
    (options := clinfer.SessionOptions()).add_initializer("shift", clinfer.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(ClinferError, match="takes no initializers"):
        clinfer.InferenceSession(NEGATION, options)
