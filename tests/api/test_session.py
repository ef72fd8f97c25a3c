"""The session in a server, and as a stand-in for ONNX Runtime's."""

import ctypes
import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyopencl as cl
import pytest

import clinfer
from clinfer.runtime.devices import choose_device
from tests.support.cached import Site, model_of, warm_site, weights_for
from tests.support.vendors import give_quirks

M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


@pytest.fixture
def site(tmp_path):
    return warm_site(tmp_path)


def test_code_for_onnxruntime_runs_with_the_import_changed(site):
    model = model_of(site.weights)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [24, 24]))
    model.producer_name, model.model_version, model.doc_string, model.domain = "maker", 7, "words", "org.a"
    onnx.helper.set_model_props(model, {"classes": "a,b"})

    def script(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        content, providers = model.SerializeToString(), ["CPUExecutionProvider"]
        for session in (
            ort.InferenceSession(content, options, providers, [{}]),
            ort.InferenceSession(content, None, providers),
            ort.InferenceSession(content, onnxruntime.SessionOptions()),
            ort.InferenceSession(content, sess_options=options, providers=providers, provider_options=[{}]),
        ):
            assert set(session.get_providers()) <= set(ort.get_available_providers())
            site.check(session.run(["y"], {"x": site.x}, ort.RunOptions())[0])
            meta = session.get_modelmeta()
            yield [getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"]
            for ports in (
                session.get_inputs(),
                session.get_outputs(),
                session.get_overridable_initializers(),
            ):
                yield [(port.name, port.shape, port.type) for port in ports]

    assert list(script(clinfer)) == list(script(onnxruntime))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"power": "max"}, "power must be"), ({"mem": "tape"}, "mem must be"), ({"keep_fp32": "Nil"}, "'Nil'")],
)
def test_a_bad_option_is_named(site, arguments, message):
    with pytest.raises(clinfer.ClinferError, match=message):
        site.session(**arguments)


def test_many_threads_share_one_session(site):
    session = site.session()

    def call(seed):
        x = np.random.default_rng(seed).standard_normal((2 + seed % 2, 24), np.float32)
        site.check(session.run(None, {"x": x})[0], x)

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(call, range(400)))) == 400


def test_threads_open_their_own_sessions_on_one_empty_cache(tmp_path):
    site = Site(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        assert len({start.output.tobytes() for start in pool.map(lambda _: site.start(), range(4))}) == 1


def test_closing_frees_device_memory_at_once(site):
    gc.disable()
    try:
        with site.session() as session:
            (output,) = session.run(None, {"x": site.x})
            step, (stream,) = session.runner.segments[0], session.engine.streams
            pooled = [memory for idle in stream.pool._idle.values() for memory in idle]
            memories = [*pooled, *stream.arena.slots.values(), *(b.memory for b in step.work.blocks.values())]
            witnesses = [cl.Buffer.from_int_ptr(memory.handle.int_ptr) for memory in memories]
            del pooled, memories
            held = [witness.reference_count for witness in witnesses]
        assert min(held) > 1 and [witness.reference_count for witness in witnesses] == [1] * len(held)
    finally:
        gc.enable()
    site.check(output)
    session.close()
    with pytest.raises(clinfer.ClinferError, match="closed"):
        session.run(None, {"x": site.x})


def test_dropping_a_session_frees_it_without_the_collector(site):
    gc.disable()
    try:
        session = site.session()
        session.run(None, {"x": site.x})
        held = [weakref.ref(part) for part in (session.runner.segments[0].work, *session.engine.streams)]
        del session
        assert [part() for part in held] == [None, None]
    finally:
        gc.enable()


def test_mobilenet_makes_few_device_allocations(tmp_path):
    if not choose_device().info.quirks.compiles_at_launch:
        pytest.skip("counts in PoCL's log of the calls that it receives")
    done = Site(tmp_path).command("run", "mobilenetv2", "--mem", "buffer", env={"POCL_DEBUG": "memory"})
    assert done.returncode == 0, done.stderr[-2000:]
    assert "compiling" in done.stderr  # the progress of a long compile
    assert 2 <= sum(done.stderr.count(f"Created {kind}") for kind in ("Buffer", "Subbuffer", "Image")) <= 16


def resources():
    """Resident bytes, which on a CPU device include the device's; then mappings, descriptors and threads."""
    gc.collect()
    own = Path("/proc/self")
    resident = int((own / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    counts = [
        len((own / "maps").read_text().splitlines()),
        *(len(os.listdir(own / n)) for n in ("fd", "task")),
    ]
    # Every buffer, program and queue holds a reference to the context.
    return np.array([resident, *counts, choose_device().context.reference_count])


def assert_level(step, warm_up, count):
    # glibc otherwise raises this threshold, and keeps tens of MB of freed arrays, which reads as growth.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    for _ in range(warm_up):
        step()
    before = resources()
    for _ in range(count):
        step()
    growth = resources() - before
    assert (growth <= [4 << 20, 16, 0, 1, 0]).all(), growth


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_level_over_ten_thousand_runs():
    session, x = (
        clinfer.InferenceSession("digits"),
        np.load(Path(__file__).parents[2] / "models/digit.npy"),
    )
    assert_level(lambda: session.run(None, {session.get_inputs()[0].name: x}), 500, 10_000)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("weights_change", [False, True])
def test_memory_is_level_over_two_hundred_sessions(tmp_path, weights_change):
    site, seeds = Site(tmp_path, width=512), iter(range(1, 1000))

    def step():
        if weights_change:
            site.save(weights_for(next(seeds), 512))
        site.start()

    assert_level(step, 200, 200)  # Python's heap peaks only after some full collections


@pytest.mark.parametrize("options", [{}, {"pinned_outputs": True}])
def test_a_large_output_owns_its_data_unless_pinned_memory_is_asked_for(options, monkeypatch):
    give_quirks(monkeypatch, cached_pinned_memory=True)
    monkeypatch.setenv("CLINFER_DISABLE", "zero-copy")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[300, 200] x) => (float[300, 200] y) { y = Neg(x) }'
    )
    with clinfer.InferenceSession(model.SerializeToString(), **options) as session:
        for x in np.random.default_rng(0).standard_normal((4, 300, 200), np.float32):
            (y,) = session.run(None, {"x": x})
            np.testing.assert_array_equal(y, -x)
            assert y.flags.owndata == (not options)
            if not options:
                y.resize(301, 200)
                np.testing.assert_array_equal(y[:300], -x)


def test_onnxruntimes_own_options_cannot_bring_initializers_in(site):
    options, weight = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(3, "f"))
    options.add_initializer("weight", weight)
    with pytest.raises(clinfer.ClinferError, match="takes no initializers"):
        clinfer.InferenceSession(site.model, options)
