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

INLINE WEIGHTS scales_from(__global const uint *scales, uint at) {
#if HALF_SCALES && DEVICE_IS_CPU
    return WITH_LANES(load_loose_halves, B_LANES)((__global const half *)scales + at);
#elif HALF_SCALES
    return load_halves4((__global const half *)scales + at);
#else
    return WITH_LANES(as_float, B_LANES)(WORDS_AT(scales + at));
#endif
}

INLINE WEIGHTS zeros_from(__global const uint *zeros, uint at) {
#if ZERO_BYTES == 1
    return WITH_LANES(convert_float, B_LANES)(*(__global const WITH_LANES(uchar, B_LANES) *)((__global const uchar *)zeros + at));
#elif ZERO_BYTES == 4
    return WITH_LANES(as_float, B_LANES)(WORDS_AT(zeros + at));
#else
    return ZERO;
#endif
}
#define scales_of(b, at) scales_from((b).words + (b).scales_at, at)
#define zeros_of(b, at) zeros_from((b).words + (b).zeros_at, at)
// For portable kernels, which have `scales_at` and `zeros_at` in scope: Mesa keeps a struct of pointers in scratch memory.
#define STORED_SCALES(words, at) STORED(HALF_SCALES, ADDRESS(uint, words, scales_at + ((at) >> HALF_SCALES)))

#ifdef __NV_CL_C_VERSION
// Left alone, the compiler spends an instruction on each constant.
INLINE float masked_into(uint word, uint mask, float raise) {
    uint both;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(both) : "r"(word), "r"(mask), "r"(as_uint(raise)));
    return as_float(both);
}
#endif

// The codes at bit `place` of `words`, less their zero points, in units of `unit`. A zero weight must be exactly
// zero before it is multiplied: taking the zero points off a sum would leave an outlier's rounding error in it.
INLINE WEIGHTS centred_at(WORDS words, const uint place, WEIGHTS zeros, const float unit) {
#if TABLE
    const WORDS codes = words >> place & 15u;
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
#elif B_LANES == 4 && !defined(__NV_CL_C_VERSION)
    // Shifts and masks are slow on Mali, so one mask serves the four bytes of a word, which conversions pick.
    const uint4 bytes = words & (((1u << BITS) - 1) << place % 8) * 0x01010101u;
#define CODE(lane) (float)LANE_OF(as_uchar4(bytes.lane), place / 8)
    return (float4)(CODE(x), CODE(y), CODE(z), CODE(w)) * (unit / (1 << place % 8)) - zeros * unit;
#else
    // In the mantissa of `raise`, a code reads as raise + code. That needs no conversion.
    const float raise = unit * (1 << (23 - place));
    const uint mask = ((1u << BITS) - 1) << place;
#ifdef __NV_CL_C_VERSION
    const float4 raised = (float4)(masked_into(words.x, mask, raise), masked_into(words.y, mask, raise),
                                   masked_into(words.z, mask, raise), masked_into(words.w, mask, raise));
#else
    const WEIGHTS raised = WITH_LANES(as_float, B_LANES)((words & mask) | as_uint(raise));
#endif
    return WHOLE_ZEROS ? raised - (raise + zeros * unit) : raised - raise - zeros * unit;
#endif
}
#if B_LANES == 4 && !defined(__NV_CL_C_VERSION)
#define CENTRED(words, index, zeros, unit) centred_at(words, (index) * BITS, zeros, unit)
#else
// For a constant index, so that one shift serves half a word.
#define CENTRED(words, index, zeros, unit) centred_at((words) >> (index) * BITS / 16 * 16, (index) * BITS % 16, zeros, unit)
#endif
// For sums that are scaled afterwards: 32 terms in this unit cannot overflow.
#define SMALL_UNIT (TABLE ? 1.0f : 1.0f / (32 << BITS))

// Where the words and the scales lie of what a panel of floats would hold at this address, and what that is.
#define WORD_INDEX(at) ((uint)(at) / (PANEL * PER_WORD) * PANEL + (uint)(at) % PANEL)
#ifdef LOAD_CODES
#define WORDS_FOR(words, at) LOAD_CODES(WORD_INDEX(at))
#else
#define WORDS_FOR(words, at) WORDS_AT(ADDRESS(uint, words, WORD_INDEX(at)))
#endif
#define BLOCK_AT(at) ((uint)(at) / (PANEL * SCALE_BLOCK) * PANEL + (uint)(at) % PANEL)
#define DECODED(words, at) \
    (centred_at(WORDS_FOR(words, at) >> (uint)(at) / PANEL % PER_WORD * BITS, 0, zeros_from(words + zeros_at, BLOCK_AT(at)), 1.0f) * \
     scales_from(words + scales_at, BLOCK_AT(at)))
