// Whether a finite lane would round to an infinite half, which 65520 is the first to do.
#if DEVICE_IS_CPU
// Doubling the bits drops the sign, and the subtraction wraps all that fits around to above infinity.
#define PAST_HALVES(bits) (2u * (bits) - 2u * 0x477ff000u)
#define ANY_OVERFLOW(lanes) INLINE int overflows##lanes(float##lanes values) { \
    const union { float##lanes all; uint each[lanes]; } bits = {values}; \
    uint least = ~0u; \
    UNROLL for (int lane = 0; lane < lanes; lane++) least = LEAST(least, PAST_HALVES(bits.each[lane])); \
    return least < PAST_HALVES(0x7f800000u); \
}
#else
// Adding its product with zero makes an infinity NaN, which fmax drops.
#define ANY_OVERFLOW(lanes) INLINE int overflows##lanes(float##lanes values) { \
    const union { float##lanes all; float each[lanes]; } sizes = {fabs(values * 0.0f + values)}; \
    float largest = sizes.each[0]; \
    UNROLL for (int lane = 1; lane < lanes; lane++) largest = fmax(largest, sizes.each[lane]); \
    return largest >= 65520.0f; \
}
#endif
ANY_OVERFLOW(4) ANY_OVERFLOW(8) ANY_OVERFLOW(16)
INLINE int overflows1(float value) { return overflows4((float4)value); }
