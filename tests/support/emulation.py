"""Makers' instructions in plain OpenCL C, so that the kernels which use them run on any device.

The layouts are those of the manuals for RDNA 3, RDNA 4, CDNA 2 and PTX, and of the extensions
cl_intel_subgroup_matrix_multiply_accumulate and cl_intel_subgroups. Lanes meet in local memory.
"""

import re

from clinfer.resources import resource_folder
from clinfer.runtime.programs import Programs

# For D = A B + C: the lane and the half that hold A[i][k] and B[k][j], and the i and j of a lane's sum `r`.
_LAYOUTS = {
    # Lanes 16 to 31 must repeat lanes 0 to 15, so each half of the wave reads the other's.
    "wmma": ("i + 16 - lane / 16 * 16, k", "j + 16 - lane / 16 * 16, k", "2 * r + lane / 16", "lane % 16"),
    "wmma12": (
        "k / 4 % 2 * 16 + i, k / 8 * 4 + k % 4",
        "k / 4 % 2 * 16 + j, k / 8 * 4 + k % 4",
        "lane / 16 * 8 + r",
        "lane % 16",
    ),
    "mfma": ("k / 4 * 16 + i, k % 4", "k / 4 * 16 + j, k % 4", "lane / 16 * 4 + r", "lane % 16"),
    "dpas8": ("k / 2, 2 * i + k % 2", "j, k", "r", "lane"),
    "dpas16": ("k, i", "j, k", "r", "lane"),
    "mma": (
        "i % 8 * 4 + k % 8 / 2, k / 8 * 4 + i / 8 * 2 + k % 2",
        "j * 4 + k % 8 / 2, k / 8 * 2 + k % 2",
        "lane / 4 + r / 2 * 8",
        "lane % 4 * 2 + r % 2",
    ),
}
# Each one's name, and the types of A, B and the sums. Halves travel as words, since a device may have none.
_SIGNATURES = {
    "wmma": ("__builtin_amdgcn_wmma_f32_16x16x16_f16_w32", "uint8", "uint8", 8),
    "wmma12": ("__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12", "uint4", "uint4", 8),
    "mfma": ("__builtin_amdgcn_mfma_f32_16x16x16f16", "uint2", "uint2", 4),
    "dpas8": ("intel_sub_group_f16_f16_matrix_mad_k16", "int8", "int8", 8),
    "dpas16": ("intel_sub_group_f16_f16_matrix_mad_k16", "short8", "int8", 8),
    "mma": ("multiply_fp16", "uint4", "uint2", 4),
}
_MATRIX = """
#undef as_half4
#undef as_half8
#undef as_half16
#define as_half4 as_uint2
#define as_half8 as_uint4
#define as_half16 as_uint8
#define HELD(operand, lane, index) vload_half(index, (__local half *)(sub_group + 2 * (lane) + operand))
float{count} emulate({a_type} a, {b_type} b, float{count} c, __local uint8 *room) {{
    const int lane = get_local_id(0) % WAVE;
    __local uint8 *sub_group = room + 2 * (get_local_id(0) - lane);
    barrier(CLK_LOCAL_MEM_FENCE);
    *(__local {a_type} *)(sub_group + 2 * lane) = a;
    *(__local {b_type} *)(sub_group + 2 * lane + 1) = b;
    barrier(CLK_LOCAL_MEM_FENCE);
    float sums[{count}];
    vstore{count}(c, 0, sums);
    _Pragma("nounroll") for (int term = 0; term < 16 * {count}; term++) {{
        const int r = term / 16, k = term % 16, i = {i}, j = {j};
        sums[r] += HELD(0, {a}) * HELD(1, {b});
    }}
    return vload{count}(0, sums);
}}
#define {name}(a, b, c, flags...) emulate(a, b, c, room)
"""
_OTHERS = """
#define get_sub_group_id() (get_local_id(0) / WAVE)
#define get_sub_group_local_id() (get_local_id(0) % WAVE)
int from_lane(int value, int lane, __local int *room) {
    barrier(CLK_LOCAL_MEM_FENCE);
    room[get_local_id(0)] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    return room[get_local_id(0) / WAVE * WAVE + lane];
}
#define __builtin_amdgcn_ds_bpermute(byte, value) from_lane(value, (byte) / 4 % WAVE, (__local int *)room)
#define intel_sub_group_shuffle_xor(value, mask) ((mask) >= WAVE ? NAN : \\
    as_float(from_lane(as_int(value), get_sub_group_local_id() ^ (mask), (__local int *)room)))
#undef sub_group_shuffle_xor
#define sub_group_shuffle_xor intel_sub_group_shuffle_xor
#define qcom_sub_group_shuffle_xor(value, mask, width, otherwise) intel_sub_group_shuffle_xor(value, mask)
#define arm_dot_acc(a, b, sum) (dot(a, b) + (sum))
int total_of(int4 terms) { return terms.x + terms.y + terms.z + terms.w; }
#define BYTES(is_signed, word) (is_signed ? convert_int4(as_char4(word)) : convert_int4(as_uchar4(word)))
#define __builtin_amdgcn_sudot4(a_is_signed, a, b_is_signed, b, sum, clamps) \\
    (total_of(BYTES(a_is_signed, a) * BYTES(b_is_signed, b)) + (sum))
#define __builtin_amdgcn_sdot4(a, b, sum, clamps) __builtin_amdgcn_sudot4(true, a, true, b, sum, clamps)
#undef dot
#define dot(a, b) total_of(convert_int4(a) * convert_int4(b))
"""
# In place of half_sums.cl, whose guard it defines.
_HALF_SUMS = """
#define HALF_SUMS_CL
#define HALF_TERMS 32
#define CALLED static __attribute__((noinline, const))
typedef ushort2 Pair;
#define as_pair(bits) as_ushort2((uint)(bits))
CALLED float2 floats_of(uint bits) { return vload_half2(0, (const half *)&bits); }
CALLED uint add_halves(uint sum, uint a, uint b) {
    vstore_half2(floats_of(a) * floats_of(b) + floats_of(sum), 0, (half *)&sum);
    return sum;
}
#define add_product(sum, a, b) as_pair(add_halves(as_uint(sum), as_uint(a), as_uint(b)))
CALLED float4 floats_of_both(uint2 bits) { return vload_half4(0, (const half *)&bits); }
#define floats_of_pairs(near, far) floats_of_both((uint2)(as_uint(near), as_uint(far)))
#define total_of_pair(pair) floats_of(add_halves(as_uint(pair), as_uint((pair).yx), 0x3c003c00)).x
"""
_REQUIRED_SIZE = re.compile(r"__attribute__\(\(intel_reqd_sub_group_size\((\d+)\)\)\)")
_USES = re.compile("__builtin_amdgcn|sub_group_shuffle|matrix_mad|arm_dot_acc|block_sums")


def _without_ptx(source):
    """For `matvec_tensor`."""
    header = (resource_folder("cl") / "vendor" / "tensor_cores.cl").read_text(encoding="utf-8")
    less = "vstore_half2(vload_half2(0, (half *)&a) - vload_half2(0, (half *)&b), 0, (half *)&difference);"
    source = re.sub(r'asm\("sub.f16x2.*', less, source.replace(header, ""))
    source = source.replace("uint4 row) {", "uint4 row, __local uint8 *room) {")
    source = re.sub(r"(block_sums\(., ., row)", r"\1, room", source)
    return source.replace("masked_into(bits, mask, as_float(raise))", "(bits) & mask | raise")


def _emulating(source, instruction, wave):
    """Intel's kernels get the sub-groups that they ask for, and otherwise the compiler's whim."""
    if required := _REQUIRED_SIZE.search(source):
        wave, source = int(required[1]), source.replace(required[0], "")
    source = _without_ptx(source) if instruction == "mma" else source
    text = f"#define WAVE {wave}\n{_OTHERS}"
    if instruction in _LAYOUTS:
        keys = ("a", "b", "i", "j", "name", "a_type", "b_type", "count")
        text += _MATRIX.format(**dict(zip(keys, _LAYOUTS[instruction] + _SIGNATURES[instruction])))
    return text + source.replace(
        "UNPACK_ARGUMENTS();", "UNPACK_ARGUMENTS(); __local uint8 room[2 * GROUP_SIZE];"
    )


class PosedPrograms(Programs):
    """Of plans for GPUs. On the embedded PoCL, optimising them would be most of a test's time."""

    optimises = True  # the default suite does not

    def _build(self, source):
        is_hurried = self.device.info.quirks.is_embedded and not self.optimises
        return super()._build("#pragma clang optimize off\n" * is_hurried + source)


class EmulatingPrograms(PosedPrograms):
    def __init__(self, device, instruction="", wave=32):
        super().__init__(device)
        self._emulated, self._has_half = (instruction, wave), device.info.capabilities.half

    def _runnable(self, source):
        source = _emulating(source, *self._emulated) if _USES.search(source) else source
        if self._has_half:
            return source
        source = source.replace("#define USES_HALF 1", "#define USES_HALF 0")  # Oclgrind only compiles them
        return _HALF_SUMS + source if "HALF_SUMS_CL" in source else source

    def prepare(self, kernels, compiling=None):
        for name, source in kernels.items():
            super().prepare({name: self._runnable(source)})
