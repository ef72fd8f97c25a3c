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
ANY_OVERFLOW(4) ANY_OVERFLOW(8) ANY_OVERFLOW(16)
#else
// Adding its product with zero makes an infinity NaN, which fmax drops.
INLINE int overflows4(float4 values) {
    const float4 sizes = fabs(values * 0.0f + values);
    return fmax(fmax(sizes.x, sizes.y), fmax(sizes.z, sizes.w)) >= 65520.0f;
}
INLINE int overflows8(float8 v) { return overflows4((float4)(v.s0, v.s1, v.s2, v.s3)) | overflows4((float4)(v.s4, v.s5, v.s6, v.s7)); }
#endif
INLINE int overflows1(float value) { return overflows4((float4)value); }
