"""`attention_tensor` with NVIDIA's instructions in plain OpenCL C, so that its indexing is tested anywhere.

The layouts are those of `ldmatrix` and `mma.sync` in the PTX manual. Lanes meet in local memory.
"""

import re

import numpy as np
import pytest

from clinfer.schedule.codegen import kernel_builder
from clinfer.schedule.layers.attention_tensor import TENSOR
from tests.schedule.test_row_kernels import add_attention
from tests.support import kernels
from tests.support.graphs import Net

EMULATION = r"""
#define SHARED_ADDRESS(pointer) 0; __local uint room[6 * GROUP_SIZE]
#define COMMIT_COPIES()
#define AWAIT_COPIES(pending)
#define copy_16_bytes(to, from, exists) \
    (tiles[(to) / 16] = (exists) ? *(__global const uint4 *)(from) : (uint4)0)
#define LANE (get_local_id(0) % 32)
#define OF_LANE(lane) (room + 6 * (get_local_id(0) - LANE + (lane)))
void publish(uint4 a, uint2 b, __local uint *room) {
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore4(a, 0, OF_LANE(LANE)), vstore2(b, 2, OF_LANE(LANE));
    barrier(CLK_LOCAL_MEM_FENCE);
}
#define from_lane_xor(value, mask) (publish(as_uint(value), 0, room), as_float(*OF_LANE(LANE ^ (mask))))
__attribute__((noinline)) uint4 rows_of(int transposes, __local ushort *tiles, __local uint *room) {
    ushort halves[8];
    for (int at = 0; at < 8; at++) {
        const int down = LANE / 4, across = LANE % 4 * 2 + at % 2;
        const uint row = *OF_LANE(at / 2 * 8 + (transposes ? across : down));
        halves[at] = tiles[row / 2 + (transposes ? down : across)];
    }
    return as_uint4(vload8(0, halves));
}
#define load_matrices(row) (publish(row, 0, room), rows_of(0, (__local ushort *)tiles, room))
#define load_transposed_matrices(row) (publish(row, 0, room), rows_of(1, (__local ushort *)tiles, room))
__attribute__((noinline)) float4 product(int in_halves, __local uint *room, int lane) {
    float sums[4] = {0};
    for (int at = 0; at < 32; at++) {
        const int r = at / 8, word = at % 8;
        __local uint *a = OF_LANE(lane / 4 * 4 + word % 4) + r / 2 + word / 4 * 2;
        __local uint *b = OF_LANE((lane % 4 * 2 + r % 2) * 4 + word % 4) + 4 + word / 4;
        sums[r] += in_halves ? dot(vload_half2(0, (__local half *)a), vload_half2(0, (__local half *)b))
                             : as_float(*a) * as_float(*b);
    }
    return vload4(0, sums);
}
#define KEEP(value)
__attribute__((noinline)) int any_published(__local uint *room) {
    int any = 0;
    for (int lane = 0; lane < 128; lane++) any |= room[6 * lane];
    return any;
}
// Of the whole group, whose warps must all reach the same barriers.
#define any_in_warp(holds) (publish(holds, 0, room), any_published(room))
#define split_a
#define split_b
#define multiply_fp16(a, b, sums) (publish(a, b, room), product(1, room, LANE) + (sums))
#define multiply_split(a, b, sums) (publish(a, b, room), product(0, room, LANE) + (sums))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "precision"), [(32, "fp16"), (40, "fp16"), (160, "fp16"), (40, "fp32"), (12, "fp32")]
)
def test_heads_that_do_not_fill_an_instruction(size, precision, monkeypatch):
    read = kernel_builder.kernel_file

    def emulating(name):
        """Every warp must reach the barriers, and a compiler is slow on many copies of them."""
        if name == TENSOR.name:
            return re.sub(r"\bUNROLL", "NO_UNROLL", read(name)).replace("continue;", ";")
        return EMULATION if name == "tensor_cores" else read(name)

    monkeypatch.setattr(kernel_builder, "kernel_file", emulating)
    monkeypatch.setitem(vars(TENSOR), "needs", ())
    engine = kernels.engine_for("desktop", {"local_memory": 97 << 10}, precision=precision)
    if not engine.device.info.is_cpu:
        pytest.skip("needs a CPU's local memory")
    net, rng = Net(), np.random.default_rng(size)
    y, expected = add_attention(net, rng, 1, 2, 70, 77, size, kernels.normal(rng, 70, 77))
    results, plan = kernels.run(engine, net, y)
    kernels.assert_close(results, [expected], kernels.LIMITS[precision])
    assert TENSOR.name in [layer.kernel for layer in plan.layers]
