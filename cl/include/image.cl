// An image holds a tensor's elements in order, four to a texel, in rows of 1 << shift texels.
__constant sampler_t NEAREST = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST;

INLINE int2 texel_of(int shift, int at) { return (int2)((at >> 2) & ((1 << shift) - 1), at >> (shift + 2)); }

// A half image may round towards zero, which biases every layer and turns an overflow into 65504.
INLINE float4 nearest_halves(float4 texel) {
    return (float4)(round_to_half(texel.x), round_to_half(texel.y), round_to_half(texel.z), round_to_half(texel.w));
}

INLINE float4 image_texels4(__read_only image2d_t image, int shift, int at) {
    return read_imagef(image, NEAREST, texel_of(shift, at));
}

INLINE float image_element(__read_only image2d_t image, int shift, int at) {
    const float4 texel = image_texels4(image, shift, at);
    return at & 2 ? (at & 1 ? texel.w : texel.z) : (at & 1 ? texel.y : texel.x);
}

// Four elements that may straddle two texels. Here and below vectors are joined lane by lane, since
// Oclgrind 21.10 crashes on the shuffle that joins them whole.
INLINE float4 image_elements4(__read_only image2d_t image, int shift, int at) {
    float4 kept = image_texels4(image, shift, at);
    if ((at & 3) == 0) return kept;
    const float4 next = image_texels4(image, shift, at + 4);
    kept.x = next.x;
    if ((at & 3) == 1) return kept.yzwx;
    kept.y = next.y;
    if ((at & 3) == 2) return kept.zwxy;
    kept.z = next.z;
    return kept.wxyz;
}

#define FOUR_LANES(quad) quad.x, quad.y, quad.z, quad.w
#define WIDER_READS(name) \
    INLINE float8 name##8(__read_only image2d_t image, int shift, int at) { \
        const float4 a = name##4(image, shift, at), b = name##4(image, shift, at + 4); \
        return (float8)(FOUR_LANES(a), FOUR_LANES(b)); \
    } \
    INLINE float16 name##16(__read_only image2d_t image, int shift, int at) { \
        const float4 a = name##4(image, shift, at), b = name##4(image, shift, at + 4); \
        const float4 c = name##4(image, shift, at + 8), d = name##4(image, shift, at + 12); \
        return (float16)(FOUR_LANES(a), FOUR_LANES(b), FOUR_LANES(c), FOUR_LANES(d)); \
    }
WIDER_READS(image_texels)
WIDER_READS(image_elements)
