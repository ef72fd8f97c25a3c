// Shared by every kernel.
#if USES_HALF && defined(cl_khr_fp16)
#define NATIVE_HALVES 1
#endif
#ifndef INLINE  // Oclgrind cannot simulate what inlining leaves behind, so its test defines this
#define INLINE static inline __attribute__((always_inline))
#endif
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll count)
// Unrolled by the preprocessor, for 1, 2, 4 or 8 turns. Mesa leaves a long body in its loop, and its arrays in scratch memory.
#define REPEAT(count, index, body) JOINED(REPEAT_, count)(index, 0, body)
#define REPEAT_1(index, first, body) { const int index = first; body; }
#define REPEAT_2(index, first, body) REPEAT_1(index, first, body) REPEAT_1(index, first + 1, body)
#define REPEAT_4(index, first, body) REPEAT_2(index, first, body) REPEAT_2(index, first + 2, body)
#define REPEAT_8(index, first, body) REPEAT_4(index, first, body) REPEAT_4(index, first + 4, body)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) < (b) ? (b) : (a))
// An unrolled loop notes in the bits of a word which turns must be done again, so that the code for that stands only once.
#define EACH_SPOILED(at, count, spoiled) NO_UNROLL for (int at = 0; (spoiled) && at < (count); at++) if ((spoiled) >> at % 32 & 1)
#define JOINED(name, lanes) name##lanes
#define WITH_LANES(name, lanes) JOINED(name, lanes)

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#if DEVICE_IS_CPU && defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
// Without the attribute, 512-bit vectors are split in two.
#define IN_GROUPS_OF(size) __kernel __attribute__((reqd_work_group_size(size, 1, 1), min_vector_width(512)))
#define OUTLINED static __attribute__((noinline, min_vector_width(512)))
// Some CPU drivers do not inline vloadn and vstoren; a vector type of scalar alignment needs no call.
#define LOOSE(type, lanes) typedef type##lanes __attribute__((aligned(sizeof(type)))) loose_##type##lanes;
#define ALL_LOOSE(type) LOOSE(type, 4) LOOSE(type, 8) LOOSE(type, 16)
ALL_LOOSE(float) ALL_LOOSE(char) ALL_LOOSE(uchar) ALL_LOOSE(short) ALL_LOOSE(ushort) ALL_LOOSE(int) ALL_LOOSE(uint)
#define LOAD_VECTOR(type, lanes, space, pointer) (*(space const loose_##type##lanes *)(pointer))
#define STORE_VECTOR(type, lanes, space, pointer, value) (*(space loose_##type##lanes *)(pointer) = (value))
#define HIGH_PRODUCT(a, b) ((ulong)(uint)(a) * (uint)(b) >> 32)
#define PREFETCH(pointer) __builtin_prefetch(pointer, 0, 2)
#define PREFETCH_NEAR(pointer) __builtin_prefetch(pointer, 0, 3)
// With AVX2, the dot products of two shorts, in the bits of the float `a`, with sixteen such pairs.
#define EIGHT_PAIR_SUMS(a, b) as_int8(__builtin_ia32_pmaddwd256(as_short16((float8)(a)), as_short16(b)))
#define PAIR_SUMS(a, b) ((int16)(EIGHT_PAIR_SUMS(a, (b).lo), EIGHT_PAIR_SUMS(a, (b).hi)))
#else
#define IN_GROUPS_OF(size) __kernel __attribute__((reqd_work_group_size(size, 1, 1)))
#define OUTLINED static __attribute__((noinline))
#define LOAD_VECTOR(type, lanes, space, pointer) vload##lanes(0, pointer)
#define STORE_VECTOR(type, lanes, space, pointer, value) vstore##lanes(value, 0, pointer)
#define HIGH_PRODUCT(a, b) mul_hi((uint)(a), (uint)(b))
#define PREFETCH_NEAR(pointer)
#ifdef __NV_CL_C_VERSION
#define PREFETCH(pointer) asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer))
#else
#define PREFETCH(pointer)
#endif
#endif
// Left alone, AMD's compiler takes a few registers too many for four waves on a SIMD.
#ifdef __AMDGCN__
#define FOUR_WAVES __attribute__((amdgpu_waves_per_eu(4)))
#else
#define FOUR_WAVES
#endif
// On Vega and CDNA those leave 64 or 128 registers, which an unrolled loop's early loads would overflow.
#ifdef __GFX9__
#define UNROLL_UNLESS_TIGHT NO_UNROLL
#else
#define UNROLL_UNLESS_TIGHT UNROLL
#endif
// These expand `lanes` first, so that it may be a macro.
#define LOAD_FLOATS(lanes, space, pointer) LOAD_VECTOR(float, lanes, space, pointer)
#define FROM_ARRAY(lanes, array) LOAD_FLOATS(lanes, __private, array)
#define FROM_GLOBAL(lanes, pointer) LOAD_FLOATS(lanes, __global, pointer)
#define TO_ARRAY(lanes, array, value) STORE_VECTOR(float, lanes, __private, array, value)

// Mesa's compiler drops a conversion to halves and back. Setting their signs again changes nothing, and hides it.
#define HALF_SIGNS(lanes, floats) convert_ushort##lanes(as_uint##lanes(floats) >> 16 & 0x8000)

#ifdef __NV_CL_C_VERSION
// NVIDIA's vloada_half and vstorea_half move one half at a time.
INLINE float2 unpack_halves(uint both) {
    float first, second;
    asm("{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }"
        : "=f"(first), "=f"(second) : "r"(both));
    return (float2)(first, second);
}
INLINE uint pack_halves(float2 pair) {
    uint both;
    asm("{ .reg .b16 x, y; cvt.rn.f16.f32 x, %1; cvt.rn.f16.f32 y, %2; mov.b32 %0, {x, y}; }"
        : "=r"(both) : "f"(pair.x), "f"(pair.y));
    return both;
}
INLINE float4 halves_of(uint2 bits) { return (float4)(unpack_halves(bits.x), unpack_halves(bits.y)); }
INLINE float4 load_halves4(__global const half *from) { return halves_of(*(__global const uint2 *)from); }
INLINE float4 round_to_halves4(float4 v) { return (float4)(unpack_halves(pack_halves(v.s01)), unpack_halves(pack_halves(v.s23))); }
INLINE float8 round_to_halves8(float8 v) { return (float8)(round_to_halves4(v.lo), round_to_halves4(v.hi)); }
INLINE void store_halves4(float4 v, __global half *to) {
    *(__global uint2 *)to = (uint2)(pack_halves(v.s01), pack_halves(v.s23));
}
INLINE void store_halves8(float8 v, __global half *to) {
    *(__global uint4 *)to = (uint4)(pack_halves(v.s01), pack_halves(v.s23), pack_halves(v.s45), pack_halves(v.s67));
}
INLINE float from_lane_xor(float value, int mask) {
    float theirs;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(theirs) : "f"(value), "r"(mask));
    return theirs;
}
// One instruction from compute capability 8.0 on, where a comparison and a selection take two to four.
#define EXTREME(op) INLINE float op##_or_nan1(float a, float b) { \
    float result; \
    asm(#op ".NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result; \
} \
INLINE float4 op##_or_nan4(float4 a, float4 b) { \
    return (float4)(op##_or_nan1(a.x, b.x), op##_or_nan1(a.y, b.y), op##_or_nan1(a.z, b.z), op##_or_nan1(a.w, b.w)); \
} \
INLINE float8 op##_or_nan8(float8 a, float8 b) { return (float8)(op##_or_nan4(a.lo, b.lo), op##_or_nan4(a.hi, b.hi)); }
EXTREME(min) EXTREME(max)
// The built-ins spend three more instructions on subnormal numbers.
#define NATIVE(name, instruction) INLINE float native_##name##1(float x) { \
    float result; \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x)); \
    return result; \
} \
INLINE float4 native_##name##4(float4 x) { return (float4)(native_##name##1(x.x), native_##name##1(x.y), native_##name##1(x.z), native_##name##1(x.w)); } \
INLINE float8 native_##name##8(float8 x) { return (float8)(native_##name##4(x.lo), native_##name##4(x.hi)); }
NATIVE(power, "ex2") NATIVE(reciprocal, "rcp")
// Loads that need neither a branch nor a selection.
INLINE float4 floats_or(__global const float *from, int exists, float otherwise) {
    float x = otherwise, y = otherwise, z = otherwise, w = otherwise;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%4]; }"
                 : "+f"(x), "+f"(y), "+f"(z), "+f"(w) : "l"(from), "r"(exists));
    return (float4)(x, y, z, w);
}
INLINE float4 halves_or(__global const half *from, int exists, uint otherwise) {
    uint near = otherwise, far = otherwise;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                 : "+r"(near), "+r"(far) : "l"(from), "r"(exists));
    return halves_of((uint2)(near, far));
}
#elif NATIVE_HALVES
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
INLINE uint pack_halves(float2 pair) { return as_uint(convert_half2_rte(pair)); }
INLINE float4 halves_of(uint2 bits) { return convert_float4(as_half4(bits)); }
#define load_halves4(from) convert_float4(*(__global const half4 *)(from))
#define ROUND_TO_HALVES(lanes) INLINE float##lanes round_to_halves##lanes(float##lanes v) { \
    return convert_float##lanes(as_half##lanes(as_ushort##lanes(convert_half##lanes##_rte(v)) | HALF_SIGNS(lanes, v))); \
}
ROUND_TO_HALVES(4) ROUND_TO_HALVES(8)
#define store_halves4(value, to) (*(__global half4 *)(to) = convert_half4_rte(value))
#define store_halves8(value, to) (*(__global half8 *)(to) = convert_half8_rte(value))
#else
#define load_halves4(from) vloada_half4(0, from)
INLINE float4 halves_of(uint2 bits) { return vload_half4(0, (const half *)&bits); }
#define ROUND_TO_HALVES(lanes) INLINE float##lanes round_to_halves##lanes(float##lanes v) { \
    ushort##lanes bits = 0; \
    vstore_half##lanes(v, 0, (half *)&bits); \
    bits |= HALF_SIGNS(lanes, v); \
    return vload_half##lanes(0, (const half *)&bits); \
}
ROUND_TO_HALVES(4) ROUND_TO_HALVES(8) ROUND_TO_HALVES(16)
#define store_halves4(value, to) vstorea_half4(value, 0, to)
#define store_halves8(value, to) vstorea_half8(value, 0, to)
#endif

// Orders a work-item's reads and writes for other groups, on the devices where they can meet.
#ifdef __NV_CL_C_VERSION
#define GLOBAL_FENCE() asm volatile("membar.gl;" ::: "memory")
#elif DEVICE_IS_CPU && defined(__clang__)
#define GLOBAL_FENCE() __sync_synchronize()
#else
#define GLOBAL_FENCE() mem_fence(CLK_GLOBAL_MEM_FENCE)
#endif

// Generated expressions are not contracted. These are, where the device can; `fma` may be emulated.
#define MULTIPLY_ADD(type) INLINE type multiply_add_##type(type a, type b, type c) { return a * b + c; }
MULTIPLY_ADD(float) MULTIPLY_ADD(float4) MULTIPLY_ADD(float8) MULTIPLY_ADD(float16)

#if DEVICE_IS_CPU
// PoCL's vload_halfn and vstore_halfn fault on an address that is not aligned to the whole vector.
#define LOOSE_HALVES(lanes) INLINE float##lanes load_loose_halves##lanes(__global const half *from) { \
    const ushort##lanes bits = LOAD_VECTOR(ushort, lanes, __global, (__global const ushort *)from); \
    return vload_half##lanes(0, (const half *)&bits); \
} \
INLINE void store_loose_halves##lanes(float##lanes value, __global half *to) { \
    ushort##lanes bits; \
    vstore_half##lanes(value, 0, (half *)&bits); \
    STORE_VECTOR(ushort, lanes, __global, (__global ushort *)to, bits); \
}
LOOSE_HALVES(4) LOOSE_HALVES(8) LOOSE_HALVES(16)

// Two instructions on x86. NaN gives `low`.
#define BOUNDED(type) INLINE type bounded_##type(type x, type low, type high) { \
    const type raised = low < x ? x : low; \
    return raised < high ? raised : high; \
}
BOUNDED(float) BOUNDED(float4) BOUNDED(float8) BOUNDED(float16)
#endif

#define LANE_OF(quad, lane) ((lane) == 0 ? (quad).x : (lane) == 1 ? (quad).y : (lane) == 2 ? (quad).z : (quad).w)
#define LANE_NUMBERS4 ((int4)(0, 1, 2, 3))
#define LANE_NUMBERS8 ((int8)(0, 1, 2, 3, 4, 5, 6, 7))
#define LANE_NUMBERS16 ((int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))

#if NATIVE_HALVES
INLINE ushort half_to_bits(float value) { return as_ushort(convert_half_rte(value)); }
INLINE float bits_to_half(ushort bits) { return as_half(bits); }
#else
// Read back by a call: PoCL 3.0 takes a variable that only a call writes for the same in all work-items,
// and keeps one copy of it across a barrier.
INLINE ushort half_to_bits(float value) {
    ushort bits[2] = {0, 0};
    vstore_half(value, 0, (half *)bits);
    return vload2(0, bits).x;
}
INLINE float bits_to_half(ushort bits) { return vload_half(0, (const half *)&bits); }
#ifndef __NV_CL_C_VERSION
INLINE uint pack_halves(float2 pair) { return half_to_bits(pair.x) | (uint)half_to_bits(pair.y) << 16; }
#endif
#endif
INLINE uint2 bits_of_halves(float4 v) { return (uint2)(pack_halves((float2)(v.x, v.y)), pack_halves((float2)(v.z, v.w))); }
INLINE float round_to_half(float value) { return bits_to_half(half_to_bits(value) | HALF_SIGNS(, value)); }

// Lane by lane, since Oclgrind 21.10 crashes on the shuffle that joins vectors whole.
INLINE uint4 four_words(uint2 near, uint2 far) { return (uint4)(near.x, near.y, far.x, far.y); }
INLINE uint4 two_words(uint2 words) { return (uint4)(words.x, words.y, 0, 0); }
// Two rows of four halves, as four pairs that each have one of both.
INLINE uint4 interleaved_halves(uint2 even, uint2 odd) {
    return (uint4)(even.x & 0xffff | odd.x << 16, even.x >> 16 | odd.x & 0xffff0000, even.y & 0xffff | odd.y << 16, even.y >> 16 | odd.y & 0xffff0000);
}
// Four floats or halves as they are stored. Converting them at once would wait for them.
#define STORED(is_half, from) ((is_half) ? two_words(*(__global const uint2 *)(from)) : *(__global const uint4 *)(from))
#define FLOATS_OF(is_half, bits) ((is_half) ? halves_of((uint2)((bits).x, (bits).y)) : as_float4(bits))

// Keeps the highest code, so that the message does not depend on which work-item came first.
INLINE void require(int holds, volatile __global int *failure, int code) {
    if (!holds) atomic_max(failure, code);
}

INLINE int clamp_address(int at, int last) { return at < 0 ? 0 : LEAST(at, last); }
