// Under --round-activations on x86: rows as signed bytes, which one instruction multiplies by unsigned codes.
// A step of a row is eight words of bytes, what a byte of one stands for, and minus their total, for the zero points.
#define ROW_PITCH (STEPS * 10)
#define BYTE_STEP 8
#define BYTE_TOTAL 9
#if DOT_vnni
#define ADD_BYTES(sum, codes, a) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"((int16)(a)))
#define WIDENED(sum) (sum)
#else  // With AVX2, a step's products of nibbles still fit in shorts.
#define AS_BYTES(words) __builtin_astype(words, char __attribute__((vector_size(32))))
#define ADD_EIGHT(sum, codes, a) as_int8(as_short16(sum) + __builtin_ia32_pmaddubsw256(AS_BYTES(codes), AS_BYTES((int8)(a))))
#define ADD_BYTES(sum, codes, a) sum = (int16)(ADD_EIGHT(sum.lo, (codes).lo, a), ADD_EIGHT(sum.hi, (codes).hi, a))
#define WIDENED(sum) PAIR_SUMS(as_float(0x10001), sum)
#endif
#define ACROSS_LANES(v, combine) \
    v = combine(v, v.s89abcdef01234567), v = combine(v, v.s45670123cdef89ab), v = combine(v, v.s23016745ab89efcd), v = combine(v, v.s1032547698badcfe)
#define PLUS(a, b) ((a) + (b))

INLINE void fill_row(PARAMETERS, int row, const float *statistics, float *to) {
    NO_UNROLL for (int col = 0; col < DEPTH; col += 32, to += 10) {
        const float16 both[2] = {row_at(ARGUMENTS, row, col, statistics), row_at(ARGUMENTS, row, col + 16, statistics)};
        // As integers, magnitudes keep their order, and NaN is the largest. It then spoils the step.
        int16 largest = MOST(as_int16(both[0]) & INT_MAX, as_int16(both[1]) & INT_MAX), total = 0;
        ACROSS_LANES(largest, MOST);
        const float step = rounding_step(as_float(largest.s0));
        UNROLL for (int side = 0; side < 2; side++) {
            const int16 steps = as_int16(both[side] * (1.0f / step) + 12582912.0f) - 0x4b400000;
            const int16 ordered = BITS == 4 ? steps.s024613578ace9bdf : steps;
            TO_ARRAY(4, to + 4 * side, as_float4(__builtin_convertvector(ordered, char16)));
            total += steps;
        }
        ACROSS_LANES(total, PLUS);
        to[BYTE_STEP] = step + step * 0.0f, to[BYTE_TOTAL] = as_float(WHOLE_ZERO < 0 ? -total.s0 : -total.s0 * WHOLE_ZERO);
    }
}
