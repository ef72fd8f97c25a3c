// If one lane is 2^23 or more, PoCL reduces all of them by the method for such angles, which fails on small ones.
#define LARGE_ANGLE 8388608.0f
#define LANES_APART(name, lanes) INLINE float##lanes name##_apart##lanes(float##lanes x) { \
    const int##lanes is_small = (x > -LARGE_ANGLE) & (x < LARGE_ANGLE); \
    const float##lanes of_small = name(is_small ? x : 0.0f); \
    return all(is_small) ? of_small : is_small ? of_small : name(x); \
}
LANES_APART(sin, 4) LANES_APART(sin, 8) LANES_APART(sin, 16)
LANES_APART(cos, 4) LANES_APART(cos, 8) LANES_APART(cos, 16)
LANES_APART(tan, 4) LANES_APART(tan, 8) LANES_APART(tan, 16)
