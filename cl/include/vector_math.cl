// exp, erf and tanh from operators alone, for CPU drivers whose built-ins are calls or scalar loops.
// The polynomials are least-squares fits at Chebyshev nodes.
#ifndef MATH_LANES
#define MATH_LANES 4
#endif
#define FLOATS WITH_LANES(float, MATH_LANES)
#define INTS WITH_LANES(int, MATH_LANES)
#define AS_FLOATS WITH_LANES(as_float, MATH_LANES)
#define AS_INTS WITH_LANES(as_int, MATH_LANES)

INLINE FLOATS vector_exp(FLOATS x) {
    x = x < -104.0f ? (FLOATS)(-104.0f) : x;
    x = x > 89.0f ? (FLOATS)(89.0f) : x;
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const FLOATS shifted = x * 1.44269504f + 12582912.0f;
    const FLOATS whole = shifted - 12582912.0f;
    const INTS exponent = AS_INTS(shifted) - 0x4b400000;
    const FLOATS rest = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
    FLOATS series = rest * 1.394618734e-03f + 8.368933322e-03f;
    series = series * rest + 4.166627150e-02f;
    series = series * rest + 1.666651839e-01f;
    series = series * rest + 5.000000076e-01f;
    series = (series * rest + 1.0f) * rest + 1.0f;
    // Two factors reach the subnormal and infinite results that one cannot.
    const INTS first = exponent >> 1;
    return series * AS_FLOATS((first + 127) << 23) * AS_FLOATS((exponent - first + 127) << 23);
}

// For x from -87 to 89. Its terms go in pairs, since an epilogue waits on the length of the chain.
INLINE FLOATS vector_bounded_exp(FLOATS x) {
    const FLOATS shifted = x * 1.44269504f + (12582912.0f + 127), whole = shifted - (12582912.0f + 127);
    const FLOATS rest = (x - whole * 0.693359375f) + whole * 2.12194440e-4f, square = rest * rest;
    const FLOATS far = square * 1.394618734e-03f + (rest * 8.368933322e-03f + 4.166627150e-02f);
    const FLOATS series = far * square + (rest * 1.666651839e-01f + 5.000000076e-01f);
    const FLOATS power = AS_FLOATS(AS_INTS(shifted) << 23);
    return (series * square + rest + 1.0f) * power;
}

INLINE FLOATS with_sign_of(FLOATS x, FLOATS magnitude) {
    return AS_FLOATS(AS_INTS(magnitude) | (AS_INTS(x) & (int)0x80000000));
}

INLINE FLOATS vector_erf(FLOATS x) {
    FLOATS size = AS_FLOATS(AS_INTS(x) & 0x7fffffff);
    size = size > 4.0f ? (FLOATS)(4.0f) : size;
    const FLOATS square = size * size;
    FLOATS near = square * 7.882497158e-05f - 8.018855007e-04f;
    near = near * square + 5.189311944e-03f;
    near = near * square - 2.685432880e-02f;
    near = near * square + 1.128359746e-01f;
    near = near * square - 3.761262690e-01f;
    near = near * square + 1.128379166e+00f;
    // Further out, log(1 - erf) is smooth.
    FLOATS far = size * 1.679044280e-04f - 2.772494065e-03f;
    far = far * size + 2.116050913e-02f;
    far = far * size - 1.017371276e-01f;
    far = far * size - 6.396720547e-01f;
    far = far * size - 1.126197707e+00f;
    far = far * size - 5.545531163e-04f;
    return with_sign_of(x, size < 1.0f ? near * size : 1.0f - vector_exp(far));
}

INLINE FLOATS vector_tanh(FLOATS x) {
    const FLOATS size = AS_FLOATS(AS_INTS(x) & 0x7fffffff);
    const FLOATS square = size * size;
    FLOATS near = square * 1.714131903e-02f - 5.298924116e-02f;
    near = near * square + 1.332482900e-01f;
    near = near * square - 3.333307189e-01f;
    near = near * square + 9.999999871e-01f;
    const FLOATS far = 1.0f - 2.0f / (vector_exp(size + size) + 1.0f);
    return with_sign_of(x, size < 0.5f ? near * size : far);
}
