"""Control flow, sequences, run-time shapes and host nodes: their results, and how few plans they take."""

import io
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.parser import parse_model
from PIL import Image

import clinfer
from clinfer.engine.model import Model
from clinfer.engine.running.runner import Trace
from clinfer.errors import ClinferError, InputError, ModelError, UnsupportedError
from clinfer.runtime.transfer import Transfers
from tests.support.graphs import (
    STORAGES,
    Const,
    assert_matches,
    random_array,
    run_onnxruntime,
    single,
)
from tests.support.numpy_target import on_numpy
from tests.support.plans import traced

RNG = np.random.default_rng(0)
X, W = random_array(RNG, (5, 4)), random_array(RNG, (4, 4))


def parsed(text, opset=21):
    return parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}').SerializeToString()


def integer(number):
    return np.array(number, np.int64)


# Both branches name a weight `k`, and the inner one reads a value from two scopes up.
BRANCHES = parsed("""m (float[5, 4] x, bool flip) => (float[] y) {
    r = Relu(x)  total = ReduceSum<keepdims = 0>(x)  zero = Constant<value = float {0}>()
    high = Greater(total, zero)
    chosen = If(high) <
        then_branch = a () => (float[] t) <float[4] k = {1, 2, 3, 4}> {
            t = If(flip) <
                then_branch = b () => (float[] u) { u = Mul(r, k) },
                else_branch = c () => (float[] u) { u = Transpose(r) }>
        },
        else_branch = d () => (float[] t) <float[4] k = {5, 6, 7, 8}> { t = Add(x, k) }>
    y = Neg(chosen)
}""")
RECURRENCE = parsed("""m (float[n, 4] x, float[4, 4] w, int64 count) => (float[] h, float[] all) {
    start = Constant<value = float[1, 4] {1, 0, -1, 2}>()  go = Constant<value = bool {1}>()
    h, all = Loop(count, go, start) <
        body = b (int64 i, bool c, float[1, 4] s) => (bool d, float[1, 4] t, float[4] o) {
        d = Identity(c)  one = Constant<value_ints = [1]>()  zero = Constant<value_ints = [0]>()
        first = Unsqueeze(i, zero)  last = Add(first, one)  window = Slice(x, first, last)
        row = Gather(x, i)  mixed = MatMul(s, w)  sum = Sum(mixed, row, window)  t = Tanh(sum)
        o = Squeeze(t, zero)
    }>
}""")
WHILE = parsed("""m (float[5, 4] x) => (float[] y, int64[] steps) {
    go = Constant<value = bool {1}>()  most = Constant<value = int64 {9223372036854775807}>()
    y, steps = Loop(most, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t, int64 o) {
        t = Add(s, s)  top = ReduceMax<keepdims = 0>(t)  limit = Constant<value = float {100}>()
        d = Less(top, limit)  o = Identity(i)
    }>
}""")
GROWING = parsed("""m (float[5, 4] x, int64 count) => (float[] y, int64 n) {
    empty = SequenceEmpty()  go = Constant<value = bool {1}>()
    all = Loop(count, go, empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
        d = Identity(c)  two = Constant<value = int64 {2}>()  rest = Mod(i, two)  odd = Cast<to = 9>(rest)
        f = Cast<to = 1>(i)
        item = If(odd) <
            then_branch = p () => (float[] u) { u = Mul(x, f) },
            else_branch = q () => (float[] u) { u = Sub(x, f) }>
        t = SequenceInsert(s, item)
    }>
    fewer = SequenceErase(all)  n = SequenceLength(fewer)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(fewer)
}""")
NESTED = parsed("""m (float[5, 4] x, int64 count) => (float[] y) {
    go = Constant<value = bool {1}>()
    y = Loop(count, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
        d = Identity(c)
        inner = Loop(i, go, s) <body = e (int64 j, bool f, float[] u) => (bool g, float[] v) {
            g = Identity(f)  v = Sin(u)
        }>
        t = Concat<axis = 0>(inner, x)
    }>
}""")
SELECTION = parsed("""m (float[5, 4] x) => (float[] y, float[] r) {
    r = Relu(x)  found = NonZero(r)  places = Transpose(found)  kept = GatherND(x, places)  y = Sqrt(kept)
}""")
COMPUTED_SHAPE = parsed("""m (float[5, 4] x) => (float[] y) {
    e = Abs(x)  flat = Constant<value_ints = [-1]>()  row = Reshape(x, flat)  top = ArgMax(row)
    cut = Slice(row, top, end)  end = Constant<value_ints = [99]>()  mean = ReduceMean<keepdims = 0>(e)
    y = Mul(cut, mean)
}""")
CASES = {
    "branches": (BRANCHES, [{"x": x, "flip": np.array(f)} for x in (X, -X) for f in (True, False)]),
    "recurrence": (RECURRENCE, [{"x": X, "w": W, "count": integer(n)} for n in (5, 1, 0)]),
    "while": (WHILE, [{"x": X}, {"x": X * 100}]),
    "growing": (GROWING, [{"x": X, "count": integer(n)} for n in (2, 4)]),
    "nested": (NESTED, [{"x": X, "count": integer(n)} for n in (3, 0)]),
    "selection": (SELECTION, [{"x": x} for x in (X, -X, -abs(X))]),
    "computed shape": (COMPUTED_SHAPE, [{"x": X}, {"x": -X}]),
}


@pytest.mark.parametrize("mem", STORAGES)
@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime_and_lowers_nothing_again(name, mem):
    model, feeds = CASES[name]
    session = Model(model, mem=mem, use_cache=False)
    counts = []
    for _ in range(2):
        for feed in feeds:
            assert_matches(session.run(None, feed), run_onnxruntime(model, feed))
        counts.append(session.runner.planned)
    assert counts[0] == counts[1]
    assert bool(session.report()["host_nodes"]) == (name == "selection")


@pytest.mark.parametrize("name", ["recurrence", "growing"])
def test_the_counter_is_not_in_the_key(name):
    model, (feed, *_) = CASES[name]
    runner, run = on_numpy(model)
    feed = feed | ({"x": random_array(RNG, (40, 4))} if name == "recurrence" else {})
    run(feed | {"count": integer(3)})
    before = runner.planned
    feed["count"] = integer(40)
    assert_matches(run(feed), run_onnxruntime(model, feed))
    assert runner.planned - before == (name == "growing")  # the final concatenation has more parts


def test_an_input_that_steers_lowering_takes_one_plan():
    model = parsed("""m (float[5, 4] x, int64[1] rows) => (float[] y) {
        r = Relu(x)  two = Constant<value_ints = [2]>()  more = Mul(rows, two)
        rest = Constant<value_ints = [-1]>()  shape = Concat<axis = 0>(more, rest)
        s = Reshape(r, shape)  y = Softmax(s)
    }""")
    session = Model(model, use_cache=False)
    for rows in (1, 5, 1):
        feeds = {"x": X, "rows": integer([rows])}
        outputs, trace = traced(session, feeds)
        assert_matches(outputs, run_onnxruntime(model, feeds))
        assert (len(trace.plans), trace.host_nodes) == (1, [])
    assert session.runner.planned <= 2


def test_a_graph_that_lowers_statically_keeps_its_single_plan():
    model = parsed("""m (float[n, 4] x) => (float[] y) {
        n = Size(x)  few = Constant<value = int64 {9}>()  large = Greater(n, few)
        parts = SplitToSequence(x)  at = Constant<value = int64 {-1}>()  last = SequenceAt(parts, at)
        y = If(large) <
            then_branch = a () => (float[] t) { t = Mul(x, last) },
            else_branch = b () => (float[] t) { t = Neg(x) }>
    }""")
    session = Model(model, use_cache=False)
    for x in (X, X[:2]):
        assert_matches(session.run(None, {"x": x}), run_onnxruntime(model, {"x": x}))
        assert len(traced(session, {"x": x})[1].plans) == 1


def test_branches_that_return_different_constants():
    _, run = on_numpy(
        parsed("""m (bool c) => (float[] y) {
        k = If(c) <
            then_branch = a () => (float[] t) { t = Constant<value_float = 1.0>() },
            else_branch = b () => (float[] t) { t = Constant<value_float = 2.0>() }>
        y = Neg(k)
    }""")
    )
    assert [run({"c": np.array(c)})[0] for c in (True, False, True)] == [-1, -2, -1]


def test_kept_plans_are_bounded():
    net = single("OneHot", integer([0, 2]), np.float32(1), Const([0, 1], np.float32))
    runner, run = on_numpy(net.model())
    for count in [*range(3, 200), 3]:
        assert_matches(run(net.feeds | {"x1": np.float32(count)}), [np.eye(count, dtype=np.float32)[[0, 2]]])
        assert len(runner.segments) < 70


def test_the_caller_owns_the_outputs():
    runner, run = on_numpy(NESTED)
    x = X.copy()
    (y,) = run({"x": x, "count": integer(0)})
    y += 1
    np.testing.assert_array_equal(x, X)
    assert runner.planned


@pytest.mark.parametrize("seed", range(12))
def test_scan_axes_and_directions(seed):
    rng = np.random.default_rng(seed)
    (a, b), ways = rng.integers(-2, 2, 2), rng.integers(0, 2, 3)
    model = parsed(f"""m (float[3] s, float[p, q] x, float[4, 3] z) => (float[] last, float[] all) {{
        last, all = Scan(s, x, z) <num_scan_inputs = 2, scan_input_axes = [{a}, 0], scan_output_axes = [{b}],
            scan_input_directions = [{ways[0]}, {ways[1]}], scan_output_directions = [{ways[2]}],
            body = g (float[3] t, float[3] u, float[3] v) => (float[3] n, float[3] o) {{
                m = Mul(t, u)  n = Add(m, v)  o = Neg(n)
            }}>
    }}""")
    feeds = {"s": random_array(rng, 3), "x": np.moveaxis(random_array(rng, (4, 3)), 0, a), "z": X.T[:, :3]}
    assert_matches(on_numpy(model)[1](feeds), run_onnxruntime(model, feeds))


def test_scan_of_opset_8_has_a_batch_and_lengths():
    text = """m (int64[2] n, float[2, 4] s, float[2, 3, 4] x) => (float[2, 4] last, float[2, 3, 4] all) {
        last, all = Scan(n, s, x) <num_scan_inputs = 1, directions = [1],
            body = g (float[4] t, float[4] u) => (float[4] v, float[4] o) { v = Add(t, u)  o = Mul(v, u) }>
    }"""
    s, x = X[:2], random_array(RNG, (2, 3, 4))
    expected = np.zeros_like(x)
    for sample, length in enumerate([3, 2]):
        rows = x[sample, :length][::-1]
        expected[sample, :length] = (s[sample] + rows.cumsum(0)) * rows
    results = on_numpy(parsed(text, 8))[1]({"n": integer([3, 2]), "s": s, "x": x})
    assert_matches(results, [s + np.stack([x[0].sum(0), x[1, :2].sum(0)]), expected])


@pytest.mark.parametrize("seed", range(6))
def test_a_slice_whose_bounds_are_inputs(seed):
    rng = np.random.default_rng(seed)
    x, bounds = random_array(rng, (4, 5, 6)), [*range(-8, 9), 2**63 - 1, -(2**63)]
    for _ in range(25):
        steps = rng.choice([-3, -1, 1, 2, 2**40], 2)
        starts, ends = (
            rng.choice(bounds, 2),
            rng.choice(bounds[:-2] + bounds[-1:] if min(steps) < 0 else bounds, 2),
        )
        net = single("Slice", x, starts, ends, [2, -3], Const(steps))
        assert_matches(on_numpy(net.model())[1](net.feeds), net.run_onnxruntime())


def test_sequences_and_optionals_as_inputs_and_outputs():
    model = parsed("""m (seq(float[]) s, optional(float[5, 4]) o) => (seq(float[]) t) {
        has = OptionalHasElement(o)
        t = If(has) <
            then_branch = a () => (seq(float[]) u) { e = OptionalGetElement(o)  n = Neg(e)
                u = SequenceInsert(s, n) },
            else_branch = b () => (seq(float[]) u) { u = Identity(s) }>
    }""")
    session = clinfer.InferenceSession(model, use_cache=False)
    assert [port.type for port in session.get_inputs()] == ["seq(tensor(float))", "optional(tensor(float))"]
    assert_matches(session.run(None, {"s": [W], "o": X})[0], [W, -X])
    assert_matches(session.run(None, {"s": [W, X]})[0], [W, X])
    with pytest.raises(InputError, match="give a list of arrays"):
        session.run(None, {"s": W})


def test_loop_trips_are_limited(monkeypatch):
    runner, run = on_numpy(RECURRENCE)
    with pytest.raises(
        ModelError, match=r"1,000,000,000,000 loop trips, over the limit .* CLINFER_MAX_LOOP_TRIPS"
    ):
        run({"x": X, "w": W, "count": integer(10**12)})
    assert runner.planned <= 2
    monkeypatch.setenv("CLINFER_MAX_LOOP_TRIPS", "50")
    with pytest.raises(ModelError, match="over the limit of 50"):
        on_numpy(WHILE)[1]({"x": -abs(X)})


@pytest.mark.parametrize(
    ("update", "condition"),
    [("Neg(s)", "Less(top, limit)"), ("Sub(s, s)", "Less(top, limit)"), ("Add(s, x)", "Less(zero, limit)")],
)
def test_a_computed_condition_that_cannot_change_is_refused_at_once(update, condition):
    model = parsed(f"""m (float[5, 4] x, bool go, float limit, float zero) => (float[] y) {{
        y = Loop(, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {{
            t = {update}  top = ReduceMax<keepdims = 0>(t)  d = {condition} }}> }}""")
    feeds = {"x": X, "go": np.array(True), "limit": np.float32(100), "zero": np.float32(0)}
    with pytest.raises(ModelError, match="9,223,372,036,854,775,807 loop trips"):
        on_numpy(model)[1](feeds)


def test_a_long_loop_whose_state_rests_is_not_taken_for_endless():
    model = parsed("""m (float[5, 4] x, bool go, int64 last) => (float[] y) {
        y = Loop(, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
            t = Neg(s)  d = Less(i, last) }> }""")
    assert_matches(on_numpy(model)[1]({"x": X, "go": np.array(True), "last": integer(140)}), [-X])


def test_unrolled_steps_meet_their_limit_before_they_are_lowered():
    rng = np.random.default_rng(0)
    weights = [Const(random_array(rng, (1, 1, 1), np.float64)) for _ in "wr"]
    net = single("RNN", np.ones((2_000_000, 1, 1)), *weights, hidden_size=1)
    with pytest.raises(ModelError, match="CLINFER_MAX_NODES"):
        net.run_numpy()


def test_a_failure_in_a_body_names_both_nodes_and_leaves_the_session_usable():
    session = Model(RECURRENCE, use_cache=False)
    with pytest.raises(ClinferError, match=r"node 'Loop_2' \(Loop\): .*(out of range|Sum|Squeeze)"):
        session.run(None, {"x": X, "w": W, "count": integer(6)})
    feeds = {"x": X, "w": W, "count": integer(5)}
    assert_matches(session.run(None, feeds), run_onnxruntime(RECURRENCE, feeds))


def host_nets(rng):
    x = rng.integers(0, 3, (4, 2, 2)).astype(np.float32)
    corners = rng.random((2, 30, 4), np.float32)
    settings = Const([8], np.int64), Const([0.2], np.float32), Const([0.3], np.float32)
    yield single("NonZero", x)
    yield single("Compress", x, rng.random(3) < 0.6, axis=-3)
    yield single("Compress", x, rng.random(11) < 0.6)
    for is_sorted in (0, 1):
        yield single("Unique", x, outputs=4, sorted=is_sorted)
        yield single("Unique", x[:, :1, 0], outputs=4, sorted=is_sorted, axis=0)
    for centred in (0, 1):
        scores = rng.random((2, 3, 30), np.float32)
        yield single("NonMaxSuppression", corners, scores, *settings, center_point_box=centred)
    pool = {"pool_int64s": [0, 2, 0, 1, 2, 2], "ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2, 3]}
    for mode in ("TF", "IDF", "TFIDF"):
        lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
        tokens = rng.integers(0, 3, (2, 9))
        yield single("TfIdfVectorizer", tokens, mode=mode, weights=[0.5, 2.0, 3.0, 4.0], **pool, **lengths)


@pytest.mark.parametrize("seed", range(4))
def test_host_operators(seed):
    for net in host_nets(np.random.default_rng(seed)):
        runner, run = on_numpy(net.model())
        assert_matches(run(net.feeds), net.run_onnxruntime())
        assert list(runner.host_nodes) == [f"{net.nodes[0].op_type}_0"]


def test_no_host_refuses_a_host_node_but_not_one_that_folds():
    with pytest.raises(UnsupportedError, match=r"'NonZero_1' \(NonZero\) must run on the host.*--no-host"):
        Model(SELECTION, no_host=True, use_cache=False).run(None, {"x": X})
    net = single("NonZero", Const(X > 0))
    assert_matches(net.run_device(no_host=True, use_cache=False), net.run_onnxruntime())


@pytest.mark.parametrize(("code", "feature"), [(11, "has_fp64"), (7, "has_int64")])
def test_only_nodes_of_a_type_that_the_device_lacks_go_to_the_host(code, feature):
    model = parsed(f"""m (float[5, 4] x) => (float[] y, {"double" if code == 11 else "int64"}[] t) {{
        [before] e = Mul(x, x)  [widen] w = Cast<to = {code}>(e)  [square] s = Mul(w, w)
        [turn] t = Transpose(s)  [narrow] n = Cast<to = 1>(s)  [after] y = Softmax(n)
    }}""")
    for no_host in (False, True):
        session = Model(model, no_host=no_host, use_cache=False)
        session.engine.info = replace(session.engine.info, **{feature: False})
        if no_host:
            with pytest.raises(UnsupportedError, match=r"'widen' .* the device lacks"):
                session.run(None, {"x": X})
            continue
        outputs, trace = traced(session, {"x": X})
        assert_matches(outputs, run_onnxruntime(model, {"x": X}))
        assert sorted(session.report()["host_nodes"]) == ["narrow", "square", "turn", "widen"]
        assert [plan.layers[0].name for plan in trace.plans] == ["before", "after"]


def test_random_operators_have_the_right_distribution_and_follow_their_seed():
    like, logits = np.zeros(40000, np.float32), np.log(np.float32([[0.2, 0.8]]))
    for net, mean, spread in [
        (single("RandomNormal", shape=[40000], mean=3.0, scale=2.0, seed=1.0), 3, 2),
        (single("RandomNormalLike", like, mean=-1.0, seed=1.0), -1, 1),
        (single("RandomUniform", shape=[40000], low=2.0, high=8.0, seed=1.0), 5, 3**0.5),
        (single("RandomUniformLike", like, seed=1.0), 0.5, 12**-0.5),
        (single("Bernoulli", like + 0.2, seed=1.0), 0.2, 0.4),
        (single("Multinomial", logits, sample_size=40000, seed=1.0), 0.8, 0.4),
    ]:
        _, run = on_numpy(net.model())
        trace = Trace()
        (first,), (second,) = run(net.feeds, trace), run(net.feeds)
        np.testing.assert_allclose([first.mean(), first.std()], [mean, spread], atol=0.03 * spread)
        np.testing.assert_array_equal(on_numpy(net.model())[1](net.feeds)[0], first)
        assert trace.host_nodes and (first != second).any()


def test_image_decoder(monkeypatch):
    def decoded(content, **attributes):
        net = single("ImageDecoder", np.frombuffer(content, np.uint8), **attributes)
        return on_numpy(net.model())[1](net.feeds)

    def encoded(array):
        Image.fromarray(array).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    colour, deep = random_array(RNG, (5, 7, 3), np.uint8), random_array(RNG, (5, 7), np.uint16)
    assert_matches(decoded(encoded(colour), pixel_format="BGR"), [colour[:, :, ::-1]])
    assert_matches(decoded(encoded(deep), pixel_format="Grayscale"), [np.uint8(deep // 256)[:, :, None]])
    assert decoded(encoded(colour)[:60])[0].size == 0
    monkeypatch.setenv("CLINFER_MAX_PICTURE_PIXELS", "34")
    with pytest.raises(InputError, match="needs 35 pixels"):
        decoded(encoded(colour))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_classical_operators(dtype):
    x = (4 * X).astype(dtype)
    for net, expected in [
        (single("Binarizer", x, threshold=0.5), (x > 0.5).astype(dtype)),
        (single("Scaler", x, offset=[1.0, 2.0, 3.0, 4.0], scale=[0.5]), np.float32((x - [1, 2, 3, 4]) / 2)),
        (single("ArrayFeatureExtractor", x, integer([3, 0, 3])), x[:, [3, 0, 3]]),
    ]:
        model = onnx.load_from_string(net.model())
        model.graph.node[0].domain = model.opset_import.add(domain="ai.onnx.ml", version=1).domain
        assert_matches(on_numpy(model.SerializeToString())[1](net.feeds), [expected])


def test_a_loop_moves_an_outer_tensor_once_and_its_state_never(monkeypatch):
    moved = []
    upload, download = Transfers.upload, Transfers.download
    monkeypatch.setattr(Transfers, "upload", lambda self, x, *a: moved.append(x.size) or upload(self, x, *a))
    monkeypatch.setattr(Transfers, "download", lambda *a: moved.append(np.prod(a[2])) or download(*a))
    feeds = {"x": random_array(RNG, (40, 4)), "w": W, "count": integer(40)}
    results = Model(RECURRENCE, disable="zero-copy").run(None, feeds)
    assert_matches(results, run_onnxruntime(RECURRENCE, feeds))
    assert sorted(size for size in moved if size > 1) == [4, 4, 16, 160, 160]


@pytest.mark.parametrize("name", CASES)
def test_a_second_session_plans_nothing(name):
    model, feeds = CASES[name]
    for is_first in (True, False):
        session = Model(model, require_cache=not is_first)
        for feed in feeds:
            assert_matches(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.runner.planned == 0


def test_the_branches_of_a_chain_are_planned_once_each():
    links = "".join(
        f"""s{n} = ReduceSum<keepdims = 0>(v{n})  c{n} = Greater(s{n}, zero)
        v{n + 1} = If(c{n}) <then_branch = a () => (float[] t) {{ u = Mul(v{n}, k)  t = Sin(u) }},
            else_branch = b () => (float[] t) {{ t = Cos(v{n}) }}>"""
        for n in range(12)
    )
    model = parsed(f"m (float[2] v0) => (float[] v12) <float zero = {{0}}, float k = {{-1.7}}> {{ {links} }}")
    runner, run = on_numpy(model)
    for x in random_array(RNG, (30, 2)):
        assert_matches(run({"v0": x}), run_onnxruntime(model, {"v0": x}), atol=1e-3)
    assert runner.planned <= 1 + 2 * 12
