// Under --round-activations: packed weights and rows as signed bytes, for dot-product instructions. Eight levels make
// two words. With four bits, the first has the even levels and the second the odd ones, as masks give them.
#if BITS == 4 && !ZERO_BYTES && WHOLE_ZERO == 8
#define BYTE_UNIT (1.0f / 16)
#define BYTES_OF_CODES(words, plane, zeros) as_int4((((words) << (4 - 4 * (plane))) & 0xf0f0f0f0u) ^ 0x80808080u)
#elif BITS == 4
#define BYTE_UNIT 1.0f
#define BYTES_OF_CODES(words, plane, zeros) \
    as_int4((((words) >> 4 * (plane) & 0x0f0f0f0fu) + (128u - convert_uint4(zeros)) * 0x01010101u) ^ 0x80808080u)
#else  // whose zero point is 128
#define BYTE_UNIT 1.0f
#define BYTES_OF_CODES(words, plane, zeros) as_int4((words) ^ 0x80808080u)
#endif

// NaN if an element is not finite, so that it spoils the sums that it would have spoilt.
INLINE float largest_magnitude(float4 v, float so_far) {
    const float spoilt = so_far + ((v.x * 0.0f + v.y * 0.0f) + (v.z * 0.0f + v.w * 0.0f));
    return spoilt == spoilt ? fmax(fmax(fmax(fabs(v.x), fabs(v.y)), fmax(fabs(v.z), fabs(v.w))), so_far) : spoilt;
}

// What a byte of one stands for. The bound keeps its reciprocal finite.
INLINE float rounding_step(float largest) { return largest < 1e-35f ? 1e-37f : largest * (1.0f / 127); }

INLINE int word_of_bytes(float4 v) {
    const int4 bytes = as_int4(v + 12582912.0f) & 255;  // which leaves the nearest integer in the low bits
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

INLINE int2 rounded_levels(float4 near, float4 far, float step) {
    near *= 1.0f / step, far *= 1.0f / step;
    if (BITS == 8) return (int2)(word_of_bytes(near), word_of_bytes(far));
    return (int2)(word_of_bytes((float4)(near.x, near.z, far.x, far.z)), word_of_bytes((float4)(near.y, near.w, far.y, far.w)));
}
