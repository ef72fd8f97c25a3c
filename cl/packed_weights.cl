// Decodes weights of BITS bits, for B_LANES neighbouring columns at once. They lie in panels as floats do,
// but a word holds PER_WORD levels of a column, and a scale and a zero point serve SCALE_BLOCK levels.
// The scales start `scales_at` words after the codes, and the zero points `zeros_at`.
#define PER_WORD (32 / BITS)
#define WORDS WITH_LANES(uint, B_LANES)
#define WEIGHTS WITH_LANES(float, B_LANES)

typedef struct { __global const uint *words; int scales_at, zeros_at; } Packed;

#if DEVICE_IS_CPU
#define WORDS_AT(pointer) WITH_LANES(as_uint, B_LANES)(FROM_GLOBAL(B_LANES, (__global const float *)(pointer)))
#else
#define WORDS_AT(pointer) (*(__global const WORDS *)(pointer))
#endif

INLINE WEIGHTS scales_of(Packed b, uint at) {
#if HALF_SCALES && DEVICE_IS_CPU
    return WITH_LANES(load_loose_halves, B_LANES)((__global const half *)(b.words + b.scales_at) + at);
#elif HALF_SCALES
    return load_halves4((__global const half *)(b.words + b.scales_at) + at);
#else
    return WITH_LANES(as_float, B_LANES)(WORDS_AT(b.words + b.scales_at + at));
#endif
}

// Put at the top of the mantissa of RAISE, a code reads as RAISE + code. That needs no conversion.
#if TABLE
#define RAISE 0.0f
#else
#define RAISE ((float)(1 << BITS))
#endif

INLINE WEIGHTS zeros_of(Packed b, uint at) {
#if ZERO_BYTES == 1
    return WITH_LANES(convert_float, B_LANES)(
        *(__global const WITH_LANES(uchar, B_LANES) *)((__global const uchar *)(b.words + b.zeros_at) + at));
#elif ZERO_BYTES == 4
    return WITH_LANES(as_float, B_LANES)(WORDS_AT(b.words + b.zeros_at + at));
#else
    return ZERO;
#endif
}

INLINE WEIGHTS raised_codes(WORDS words, uint index) {
#if TABLE
    const WORDS codes = words >> index * BITS & 15u;
#if DEVICE_IS_CPU && defined(__clang__) && defined(__x86_64__)
    const float16 table = (float16)(TABLE_ENTRIES);  // so that the lookup is one permutation
#else
    const float table[16] = {TABLE_ENTRIES};
#endif
#define LOOK_UP(a, b, c, d) table[codes.s##a], table[codes.s##b], table[codes.s##c], table[codes.s##d]
#if B_LANES == 4
    return (float4)(LOOK_UP(0, 1, 2, 3));
#else
    return (float16)(LOOK_UP(0, 1, 2, 3), LOOK_UP(4, 5, 6, 7), LOOK_UP(8, 9, a, b), LOOK_UP(c, d, e, f));
#endif
#else
    const int up = 23 - BITS - (int)index * BITS;
    const WORDS placed = up >= 0 ? words << (uint)up : words >> (uint)-up;
    return WITH_LANES(as_float, B_LANES)((placed & ((1u << BITS) - 1) << (23 - BITS)) | as_uint(RAISE));
#endif
}

// What a panel of floats would hold at this address.
INLINE WEIGHTS decoded(Packed b, uint panel, uint at) {
    const uint level = at / panel, col = at % panel, block = level / SCALE_BLOCK * panel + col;
    const WEIGHTS raised = raised_codes(WORDS_AT(b.words + level / PER_WORD * panel + col), level % PER_WORD);
    return (raised - RAISE - zeros_of(b, block)) * scales_of(b, block);
}
