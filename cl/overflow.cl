// Raises the failure flag to `code` if a finite lane would round to an infinite half, which 65520 is the first to do.
#ifdef __NV_CL_C_VERSION
// Adding its product with zero makes an infinity NaN, which fmax drops. A branch would hold up an epilogue's loads.
#define REQUIRE_HALVES(lanes) INLINE void require_halves##lanes(float##lanes values, __global int *failure, int code) { \
    const union { float##lanes all; float each[lanes]; } sizes = {fabs(values * 0.0f + values)}; \
    float largest = sizes.each[0]; \
    UNROLL for (int lane = 1; lane < lanes; lane++) largest = fmax(largest, sizes.each[lane]); \
    asm volatile("{ .reg .pred p; setp.ge.f32 p, %0, 65520.0; @p red.global.max.s32 [%1], %2; }" \
                 ::"f"(largest), "l"(failure), "r"(code)); \
}
#else
// Doubling the bits drops the sign, and the subtraction wraps all that fits around to above infinity.
#define PAST_HALVES(bits) (2u * (bits) - 2u * 0x477ff000u)
#define REQUIRE_HALVES(lanes) INLINE void require_halves##lanes(float##lanes values, __global int *failure, int code) { \
    const union { float##lanes all; uint each[lanes]; } bits = {values}; \
    uint least = ~0u; \
    UNROLL for (int lane = 0; lane < lanes; lane++) least = LEAST(least, PAST_HALVES(bits.each[lane])); \
    require(least >= PAST_HALVES(0x7f800000u), failure, code); \
}
#endif
REQUIRE_HALVES(4) REQUIRE_HALVES(8) REQUIRE_HALVES(16)
INLINE void require_halves1(float value, __global int *failure, int code) { require_halves4((float4)value, failure, code); }
