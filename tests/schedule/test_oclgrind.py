"""Every portable kernel variant, at small sizes, is clean under Oclgrind: make test-oclgrind."""

import re
from functools import partial
from itertools import product

import numpy as np
import pyopencl as cl
import pytest

from clinfer.ir.reference import evaluate_network
from clinfer.resources import resource_folder
from clinfer.runtime.devices import choose_device
from clinfer.tools.selftest.samples import sample_for
from tests.ops.test_experts import SWIGLU, integers, tokens
from tests.ops.test_group_query_attention import add_gqa
from tests.ops.test_linear_attention import operands
from tests.schedule.test_matmul_kernels import add_conv
from tests.schedule.test_row_kernels import add_attention, spatial
from tests.support.emulation import EmulatingPrograms
from tests.support.graphs import Const, Net
from tests.support.kernels import (
    LIMITS,
    assert_close,
    engine_for,
    is_simulated,
    normal,
    stored,
    tuned_network,
)
from tests.support.low_bit import n_bits
from tests.support.simulation import device_for, keep, run_bare_kernel, simulate

# An image of floats is read and written by the same code as one of halves.
STORAGES = [("buffer", "fp32"), ("buffer", "fp16"), ("image", "fp16")]
NVIDIA_ONLY = {
    "attention_tensor",
    "bulk_copies",
    "gemm_tensor",
    "matvec_nibbles",
    "matvec_tensor",
    "staged_tiles",
    "tensor_cores",
    "tensor_probe",
    "tensor_tiles",
    "warpgroup_slices",
    "warpgroups",
}  # inline PTX


def products(net, rng):
    y, _ = add_conv(net, rng, (3, 5), 7, 5, (3, 3), pads=[1] * 4)
    return [y, net.op("MatMul", normal(rng, 2, 3, 69), normal(rng, 2, 69, 7))]


def deep_product(net, rng):
    return [net.op("MatMul", normal(rng, 3, 261), Const(normal(rng, 261, 5)))]


def winograd(net, rng):
    """The zeros make some pixels turn to their own terms."""
    y, _ = add_conv(net, rng, (13, 14), 25, 17, (3, 3), pads=[1] * 4)
    net.feeds["x0"][..., :2, :2] = 0
    return [y]


def grouped(net, rng):
    return [
        add_conv(net, rng, (8, 7), channels, 12, (3, 2), group=3, pads=[1] * 4)[0] for channels in (24, 12)
    ]


def stem(net, rng):
    return [add_conv(net, rng, (4, 37), 3, 21, (3, 3), strides=[2, 2], pads=[1] * 4)[0]]


def separable(net, rng):
    def block(x):
        filtered = net.op(
            "Conv", x, Const(normal(rng, 130, 1, 3, 3)), group=130, strides=[2, 2], pads=[1] * 4
        )
        return net.op("Conv", net.op("Relu", filtered), Const(normal(rng, 5, 130, 1, 1)))

    wide = net.op(
        "Conv", normal(rng, 1, 2, 33, 31), Const(normal(rng, 130, 2, 1, 1)), Const(normal(rng, 130))
    )
    return [block(wide), block(normal(rng, 1, 130, 33, 31))]


def windows(net, rng):
    picture = spatial(net, normal(rng, 1, 11, 5, 7))
    return [
        net.op("Conv", picture, Const(normal(rng, 11, 1, 3, 3)), group=11, pads=[1] * 4),
        net.op("AveragePool", picture, kernel_shape=[2, 2], strides=[3, 3], pads=[1] * 4),
    ]


def maps_and_reductions(net, rng):
    picture, rows = spatial(net, normal(rng, 1, 11, 5, 7)), stored(net, normal(rng, 3, 21))
    return [
        net.op("GlobalAveragePool", picture),
        net.op("ReduceMax", picture, [1]),
        net.op("ReduceSum", normal(rng, 2, 130), [1]),
        net.op("Concat", picture, net.op("Gelu", picture), axis=1),
        # Each way that a vector can straddle texels.
        *(net.op("Tanh", net.op("Slice", rows, [first], [first + 17], [1])) for first in (1, 2, 3)),
        net.op("Softmax", rows),
        net.op("Gather", rows, np.array([2, -3])),
    ]


def pictures(net, rng):
    """A group norm of a block that two layers write; and a doubled picture."""
    parts = (add_conv(net, rng, (9, 8), 3, 8, (1, 1))[0] for _ in range(2))
    gain, scales = Const(normal(rng, 16)), Const([1, 1, 2, 2], np.float32)
    doubled = net.op("Resize", normal(rng, 1, 1, 32, 32), None, scales)
    return [
        net.op("GroupNormalization", net.op("Concat", *parts, axis=1), gain, gain, num_groups=2),
        net.op("Conv", doubled, Const(normal(rng, 4, 1, 3, 3)), pads=[1] * 4),
    ]


def attention(net, rng, queries, keys):
    return [add_attention(net, rng, 1, 2, queries, keys, 4, normal(rng, keys))[0]]


def fully_masked_attention(net, rng):
    mask = np.where(np.arange(3) > np.arange(5)[:, None], 0, -np.inf).astype(np.float32)
    mask[0, 1] = np.nan  # so that this query is attended to plainly
    return [add_attention(net, rng, 1, 1, 5, 3, 4, mask, zero_undefined=True)[0]]


def ordered(net, rng):
    x = net.name(normal(rng, 2, 75))
    targets, updates = rng.integers(0, 9, (2, 30)), normal(rng, 2, 30)
    return [
        net.op("CumSum", x, Const(1, np.int64)),
        *net.op("TopK", x, [9], outputs=2),
        net.op("ScatterElements", x, targets, updates, axis=1, reduction="add"),
        net.op("ScatterElements", x, targets, updates, axis=1),
    ]


def serial_orders(net, rng):
    x, rows = net.name(normal(rng, 2, 555)), rng.integers(0, 2, (260, 1))
    return [
        *(net.op("TopK", x, [count], outputs=2)[0] for count in (3, 17, 555)),
        net.op("Neg", net.op("ScatterND", normal(rng, 2, 3), rows, normal(rng, 260, 3), reduction="max")),
    ]


def recurrences(net, rng):
    def layer(op, gates, **attributes):
        weights = (Const(normal(rng, 2, gates * 19, depth) / 4) for depth in (3, 19))
        return net.op(
            op, normal(rng, 2, 3, 3), *weights, hidden_size=19, direction="bidirectional", **attributes
        )

    return [layer("LSTM", 4), layer("GRU", 3)]


def decoding(net, rng):
    return [add_attention(net, rng, 1, 2, 1, 67, 16, normal(rng, 67))[0]]


def shared_heads(net, rng):
    step = add_gqa(net, rng, 1, [290], heads=(4, 1), turned=16)[0]
    return [step, add_gqa(net, rng, 5, [40], local_window_size=3)[0]]


def low_bits(net, rng):
    row = net.op("LayerNormalization", normal(rng, 1, 70), Const(normal(rng, 70)))
    siblings = [net.op("Tanh", n_bits(net, rng, row, 70, cols, zeros="packed")) for cols in (21, 9)]
    dense = net.op("MatMul", normal(rng, 1, 70), Const(normal(rng, 70, 61)))
    return [*siblings, dense, n_bits(net, rng, normal(rng, 3, 70), 70, 9, bits=8)]


def halves(net, rng):
    y, _ = add_conv(net, rng, (3, 5), 7, 5, (3, 3), pads=[1] * 4)
    return [y, n_bits(net, rng, net.op("Tanh", normal(rng, 5, 70)), 70, 9, zeros="packed")]


def rounded(net, rng):
    """Whole numbers up to 127 are rounded to themselves."""
    rows = [
        np.where(np.arange(70) % 8, rng.integers(-127, 128, (count, 70)), 127).astype("f4")
        for count in (1, 5)
    ]
    return [n_bits(net, rng, a, 70, 61, zeros="packed") for a in rows]


def smallest(variant):
    return lambda c: c.variant == variant and c.tile_rows <= c.tile_cols == 32 and c.slices == c.splits == 1


def split_keys(net, rng):
    return [add_gqa(net, rng, 1, [450], heads=(2, 1), size=8)[0]]


def experts(net, rng):
    weights = [*integers(rng, 64, 32, block=16)[0], *integers(rng, 32, 32, block=16)[0]]
    form = SWIGLU | {"k": 2, "block_size": 16, "domain": "com.microsoft"}
    return [net.op("QMoE", *tokens(rng, rows, 32), *weights, **form) for rows in (1, 13)]


def linear_attention(net, rng):
    given, heads = operands(rng, 3, (1, 1, 2), depth=20, size=5), {"q_num_heads": 1, "kv_num_heads": 2}
    return net.op("LinearAttention", *given, domain="com.microsoft", outputs=2, **heads)


def integer_products(net, rng):
    def convolve(channels, group):
        pixels = rng.integers(0, 256, (1, channels * group, 3, 3), np.uint8)
        filters = Const(rng.integers(0, 256, (6 if group == 1 else 4 * group, channels, 3, 3), np.uint8))
        zeros = Const(3, np.uint8), Const(100, np.uint8)
        return net.op("ConvInteger", pixels, filters, *zeros, group=group, pads=[1] * 4)

    return [convolve(4, group=2), convolve(5, group=1)]  # only the second is deep enough to be sliced


PRODUCT_FORMS = {
    "panel": ("cpu", lambda c: c.item_cols == 32),
    "register": ("mobile", lambda c: c.variant == "register"),
    "vector": ("desktop", lambda c: c.variant == "vector"),
    "tiled": ("desktop", lambda c: c.variant == "tiled" and c.tile_rows == 64 and c.slices == c.splits == 1),
    "sliced_and_split": ("desktop", lambda c: c.slices == 4 and c.stages == 2 and c.splits == 2),
    "one_stage": ("desktop", lambda c: c.slices == 8 and c.splits == 1),
    "register_split": ("mobile", lambda c: c.variant == "register" and c.splits == 2),
}
# The profile, changes to it, queries and keys.
ATTENTION_FORMS = {
    "panel": ("cpu", {}, 5, 67),
    "tiled_without_staged_queries": ("vega", {}, 5, 37),
    "wide_panel": ("cpu", {}, 19, 7),
    "register": ("mobile", {}, 67, 7),
    "register_teams": ("mobile", {}, 5, 37),
    "tiled": ("desktop", {}, 5, 37),
    "tiled_small_groups": ("desktop", {"max_work_group": 64}, 5, 7),
}


def prepare(build, profile, wanted=None, changes=None, mem="buffer", **options):
    """The engine, the model, the names of its outputs and its network."""
    net, engine = Net(), engine_for(profile, changes, device_for(mem), mem=mem, **options)
    outputs = build(net, np.random.default_rng(0))
    pick = wanted and (lambda choices: next(filter(wanted, choices)))
    return engine, net, outputs, tuned_network(engine, net, outputs, pick)


def _cases():
    for mem, precision in STORAGES:
        case, storage = partial(partial, prepare, mem=mem, precision=precision), f"{mem}-{precision}"
        for variant, (profile, wanted) in PRODUCT_FORMS.items():
            yield f"{variant}-{storage}", case(products, profile, wanted, conv="direct")
        for variant in ("panel", "register"):  # after im2col, any variant sees a plain matrix, as in a MatMul
            yield f"im2col-{variant}-{storage}", case(products, *PRODUCT_FORMS[variant], conv="im2col")
        yield f"deep_panel-{storage}", case(deep_product, "cpu")
        for profile in ("cpu", "desktop", "mobile"):
            for build in (windows, maps_and_reductions):
                yield f"{build.__name__}-{profile}-{storage}", case(build, profile)
        # With no compute units, even this grid fills the device, and a work-item takes several pixels.
        yield f"windows-full-{storage}", case(windows, "mobile", changes={"compute_units": 0})
        for variant, (profile, changes, queries, keys) in ATTENTION_FORMS.items():
            build = partial(attention, queries=queries, keys=keys)
            yield f"attention-{variant}-{storage}", case(build, profile, changes=changes)
    for mem in ("buffer", "image"):
        narrow = partial(partial, prepare, mem=mem, precision="fp16")
        for profile, form in (("fast desktop", "tiled"), ("fast mobile", "register")):
            yield f"{form}-half-{mem}", narrow(halves, profile, smallest(f"{form} half"))
            yield (
                f"{form}-byte-{mem}",
                narrow(rounded, profile, smallest(f"{form} byte"), round_activations=True),
            )
        yield f"attention-half-{mem}", narrow(partial(attention, queries=5, keys=37), "fast desktop")
        yield f"winograd-{mem}", partial(prepare, winograd, "cpu", mem=mem)
    yield "split_keys", partial(prepare, split_keys, "desktop")
    shuffling = {"winners": (("reduction", "khr_shuffle"),)}
    for build in (split_keys, low_bits, maps_and_reductions):
        yield f"{build.__name__}-shuffles", partial(prepare, build, "fast desktop", changes=shuffling)
    for profile, build in product(("cpu", "desktop"), (experts, linear_attention)):
        yield f"{build.__name__}-{profile}", partial(prepare, build, profile)
    yield "grouped", partial(prepare, grouped, "cpu")
    yield "stem", partial(prepare, stem, "cpu")
    yield "separable", partial(prepare, separable, "cpu", changes={"compute_units": 2})
    yield "serial_orders", partial(prepare, serial_orders, "cpu")
    for profile in ("cpu", "desktop", "mobile"):
        for build in (
            ordered,
            recurrences,
            decoding,
            shared_heads,
            low_bits,
            integer_products,
            fully_masked_attention,
            pictures,
        ):
            yield f"{build.__name__}-{profile}", partial(prepare, build, profile)


CASES = dict(_cases())
GENERATING = [("sample", "cpu"), ("sample", "desktop"), ("chain", "cpu")]  # no ONNX graph can hold these


def prepare_generating(variant, profile):
    model = sample_for(variant)
    return engine_for(profile, None, device_for("buffer")), model, None, model.network()


@pytest.fixture
def complaints(capfd):
    if not is_simulated(choose_device()):
        pytest.skip("needs Oclgrind")
    return lambda: re.sub(r"\d+ warnings? generated.\n", "", capfd.readouterr().err)


def test_every_portable_source_has_a_case():
    files = {path.stem: path.read_text(encoding="utf-8") for path in resource_folder("cl").glob("*/*.cl")}
    sources = set()
    for case in (*CASES.values(), *(partial(prepare_generating, *case) for case in GENERATING)):
        engine, _, _, network = case()
        sources.update(engine.schedule(network).plan.kernels.values())
    files = {name: text for name, text in files.items() if not name.startswith("generic_")}
    unused = {name for name, text in files.items() if not any(text in source for source in sources)}
    # One times kernels, and is in no plan; two are for PoCL alone; test_vendor_kernels.py has the others.
    others = {"hold", "trigonometry", "round_panels", "gemm_matrix", "attention_matrix", "matrix_units"}
    assert unused == NVIDIA_ONLY | others


FAULTS = [
    ("x[9] = 1;", "Invalid write"),
    ("x[get_global_id(0)] = x[9];", "Invalid read"),
    ("x[0] = get_global_id(0);", "data race"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mem", "body", "complaint"),
    [(mem, *fault) for mem in ("buffer", "image") for fault in FAULTS]
    + [("buffer", "x[get_global_id(0)] = x[3];", "Uninit")],
)
def test_oclgrind_is_watching(complaints, mem, body, complaint):
    device = device_for(mem)
    buffer = keep(cl.Buffer(device.context, cl.mem_flags.READ_WRITE, 16))
    run_bare_kernel(device, cl.CommandQueue(device.context), f"(__global int *x) {{ {body} }}", buffer, 2)
    assert complaint in complaints()


@pytest.mark.slow
def test_a_skipped_launch_shows_as_an_uninitialised_read(complaints, monkeypatch):
    engine, net, _, network = prepare(deep_product, "mobile")
    launch, skipped = cl.enqueue_nd_range_kernel, []

    def skip_the_first(queue, kernel, *sizes):
        if skipped or kernel.function_name == "bare":
            return launch(queue, kernel, *sizes)
        skipped.append(kernel)
        return cl.enqueue_marker(queue)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", skip_the_first)
    simulate(engine, network, net.feeds)
    assert "Uninit" in complaints()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_clean(complaints, name):
    engine, net, outputs, network = CASES[name]()
    results = simulate(engine, network, net.feeds)
    if text := complaints():
        pytest.fail(text[:3000], pytrace=False)
    assert_close(results, net.run_onnxruntime(*outputs), LIMITS[engine.options.precision])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "depth", "cols", "zeros"),
    [(3, 1120, 37, None), (13, 96, 37, "packed"), (27, 64, 70, None), (27, 32, 5, None)],
)
def test_a_few_rows_on_emulated_tensor_cores(complaints, monkeypatch, rows, depth, cols, zeros):
    monkeypatch.setattr("clinfer.engine.device.probe.tensor_core_fault", lambda *_: None)
    posing = {"platform": "NVIDIA CUDA", "compute_capability": 80, "compute_units": 4}
    device = device_for("image")  # without the check of uninitialised values, which crashes on it
    engine = engine_for("desktop", posing, device, precision="fp16")
    net, rng = Net(), np.random.default_rng(0)
    outputs = [n_bits(net, rng, net.op("Tanh", normal(rng, rows, depth)), depth, cols, zeros=zeros)]
    network = tuned_network(engine, net, outputs, None)
    engine.programs = EmulatingPrograms(engine.device, "mma")
    assert engine.schedule(network).plan.layers[-1].kernel == "matvec_tensor"
    assert_close(simulate(engine, network, net.feeds), net.run_onnxruntime(*outputs), LIMITS["fp16"])
    assert not complaints()


@pytest.mark.slow
def test_sampling_is_clean(complaints):
    """Oclgrind cannot follow a chain's addresses, which pass through integers."""
    for profile in ("cpu", "desktop"):
        engine, model, _, network = prepare_generating("sample", profile)
        expected = [*evaluate_network(network, model.feeds).values()]
        np.testing.assert_equal(simulate(engine, network, model.feeds), expected)
        assert not complaints()
