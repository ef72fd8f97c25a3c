"""The workarounds touch nothing of anyone else's, and survive the loss of what they lean on."""

import subprocess
import sys
from importlib.metadata import requires, version

import numpy as np
import pyopencl as cl
import pytest

from clinfer.errors import DeviceError
from clinfer.resources import resource_folder
from clinfer.runtime.devices import choose_device
from clinfer.runtime.drivers import embedded_pocl, hopper
from clinfer.runtime.drivers.kernel_objects import make_kernel
from clinfer.runtime.programs import compile_source
from tests.support.commands import DIGIT, DIGITS

RUN = f"""
import numpy, clinfer
session = clinfer.InferenceSession({str(DIGITS)!r})
for _ in range(4):
    (scores,) = session.run(None, {{session.get_inputs()[0].name: numpy.load({str(DIGIT)!r})}})
print(scores.round(3).tolist())
"""


def output_of(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_pyopencl_is_unchanged_for_other_code():
    before = """
import sys, pyopencl as cl
def members():
    owners = [cl, cl._cl, *(x for x in vars(cl).values() if isinstance(x, type))]
    return {(owner, n): x for owner in owners for n, x in vars(owner).items() if type(x) is not type(sys)}
earlier = members()
"""
    after = """
assert members() == earlier
context = session._sess.model.engine.device.context
queue, numbers = cl.CommandQueue(context), numpy.zeros(3, numpy.int32)
buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 12)
program = cl.Program(context, "kernel void fill(global int *x, int n) { x[get_global_id(0)] = n; }").build()
program.fill(queue, (3,), None, buffer, numpy.int32(7))
cl.enqueue_copy(queue, numbers, buffer)
print(numbers)
"""
    assert output_of(before + RUN + after).splitlines()[1] == "[7 7 7]"


def test_public_calls_serve_where_private_ones_are_gone():
    hide = """
from clinfer.runtime.drivers import direct, kernel_objects, private_calls
private_calls._private = {}
direct.loader_path = lambda: "no such loader"
kernel_objects._MODULE = "pyopencl.renamed"
"""
    assert output_of(hide + RUN) == output_of(RUN)


def test_the_loader_is_reached_directly():
    from clinfer.runtime.drivers.direct import device_fact

    device = choose_device()
    assert device_fact(device.handle, 0x102B).rstrip(b"\0").decode().strip() == device.info.name


@pytest.mark.parametrize(
    "rounded", ["round_to_half(x[me])", "round_to_halves4(x[me]).x", "half_to_bits(x[me])"]
)
def test_a_rounded_value_is_each_work_items_own_across_a_barrier(rounded):
    device, x = choose_device(), np.random.default_rng(0).standard_normal(16, np.float32)
    source = (
        (resource_folder("cl") / "include/common.cl").read_text()
        + f"""
    IN_GROUPS_OF(16) void reverse(__global float *x) {{
        const int me = get_local_id(0);
        for (int turn = 0; turn < get_num_groups(0); turn++) {{
            const float mine = {rounded};
            barrier(CLK_GLOBAL_MEM_FENCE);
            x[15 - me] = mine;
            barrier(CLK_GLOBAL_MEM_FENCE);
        }}
    }}"""
    )
    kernel, queue = make_kernel(compile_source(device, source), "reverse"), cl.CommandQueue(device.context)
    kernel.set_arg(0, buffer := cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x))
    cl.enqueue_nd_range_kernel(queue, kernel, (16,), (16,))
    cl.enqueue_copy(queue, result := np.empty_like(x), buffer)
    expected = x[::-1].astype(np.float16)
    np.testing.assert_array_equal(result, expected.view(np.uint16) if "bits" in rounded else expected)


@pytest.fixture
def embedded():
    if not (device := choose_device()).info.quirks.is_embedded:
        pytest.skip("needs the embedded PoCL")
    return device


def test_the_embedded_pocl_is_the_pinned_build(embedded):
    assert any(
        f"pocl-binary-distribution=={version('pocl-binary-distribution')};" in x for x in requires("clinfer")
    )


def test_the_edit_of_the_record_reaches_the_compiler(embedded):
    """A processor is renamed whatever this one is, and Clang's macros tell what was compiled for."""
    script = """
from clinfer.runtime.drivers import embedded_pocl, hopper
from clinfer.runtime.devices import choose_device
from clinfer.runtime.programs import compile_source
from clinfer.cache import drivers
drivers.settle(None)
embedded_pocl.fitting_name = lambda *_: "core2"
compile_source(choose_device(), "#ifndef __core2__\\n#error\\n#endif\\n__kernel void nothing() {}")
print("renamed")
"""
    assert output_of(script) == "renamed\n"


@pytest.mark.parametrize("offset", [0, 8, 1 << 60])
def test_another_layout_of_the_record_is_refused_unedited(embedded, offset, monkeypatch):
    address = embedded.handle.int_ptr
    name = embedded_pocl._strings_at([address + embedded_pocl._CPU_OFFSET])
    monkeypatch.setattr(embedded_pocl, "fitting_name", lambda *_: "core2")
    monkeypatch.setattr(embedded_pocl, "_TRIPLE_OFFSET", offset)
    with pytest.raises(DeviceError, match="install your system's PoCL"):
        embedded_pocl.name_the_processor(address, embedded.info.version)
    assert embedded_pocl._strings_at([address + embedded_pocl._CPU_OFFSET]) == name


def test_hidden_instructions_are_uncovered_in_their_own_kernels_alone():
    plain = b".entry plain(\n)\n.reqntid 128, 1, 1\n{\n\ttrap;\n}\n"
    body = b" mov.b32 held_sums8_0, held_scores64_0; mov.b32 held_sums8_10, 0;\n}\n"
    hidden = b".entry wide(\n)\n.reqntid 256, 1, 1\n{\n\ttrap; //-sm_90a 2\n//+sm_90a" + body
    shown = b".entry wide(\n)\n.reqntid 256, 1, 1\n.minnctapersm 2\n"
    shown += b"{\n.reg .b32 held_scores64_<256>;.reg .b32 held_sums8_<256>;\n\t\n" + body
    head = b".version 9.0\n.target sm_90%s, texmode_independent\n"
    assert hopper.uncovered(head % b"" + plain + hidden + plain) == head % b"a" + plain + shown + plain


def test_a_driver_whose_binary_hides_nothing_is_refused_before_its_kernel_could_trap():
    device = choose_device()
    with pytest.raises(DeviceError, match="not PTX"):
        compile_source(device, f"__kernel void nothing() {{}} {hopper.MARK}\n")
