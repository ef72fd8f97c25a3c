// Whether no finite lane would round to an infinite half. Doubling the bits drops the sign, and the subtraction
// wraps all that fits around to above infinity, so that one comparison serves the least of the lanes.
#define PAST_HALVES(bits) (2u * (bits) - 2u * 0x477ff000u)  // those of 65520
#define FITS_HALVES(lanes) INLINE int fits_halves##lanes(float##lanes values) { \
    const union { float##lanes all; uint each[lanes]; } bits = {values}; \
    uint least = ~0u; \
    UNROLL for (int lane = 0; lane < lanes; lane++) least = LEAST(least, PAST_HALVES(bits.each[lane])); \
    return least >= PAST_HALVES(0x7f800000u); \
}
FITS_HALVES(4) FITS_HALVES(8) FITS_HALVES(16)
INLINE int fits_halves1(float value) { return fits_halves4((float4)value); }
