// The operands of every attention kernel. A `head` counts over (batch, head); HEAD_SIZE and VALUE_SIZE
// are multiples of four, and `k_sharing` heads share one of the keys'. The softmax is taken block by block
// against a running maximum, so memory does not grow with the square of the length.
#define START_OF(name, head) \
    (name##_offset + (head) / heads * name##_batch_stride + (head) % heads / name##_sharing * name##_head_stride)
#define TOKEN_AT(name, head, token) (name##_place(head, token) * name##_token_stride)
#define ROW_OF(name, head, token) (START_OF(name, head) + TOKEN_AT(name, head, token))
#define q_place(head, token) (token)
#define v_place k_place
#if PAGED  // a table has the place of each key that exists
#define k_place(head, token) LOAD_PLACE((head) / heads * keys + (token))
#else
#define k_place q_place
#endif

// Keys outside these score minus infinity. Neither falls from one query to the next.
// Those past the last query's end are never read, since the spare rows of a cache may hold NaN.
#if SPANNED
#define FIRST_KEY(head, query) clamp_address(first_key(ARGUMENTS, head, query), keys - 1)
#define KEY_END(head, query) clamp_address(key_end(ARGUMENTS, head, query), keys)
#else
#define FIRST_KEY(head, query) 0
#define KEY_END(head, query) keys
#endif

// While every score so far is minus infinity, subtracting the maximum would give NaN.
#define SAFE_MAXIMUM(top) ((top) == -INFINITY ? 0.0f : (top))

// Of a score less the maximum, so at most zero.
INLINE float softmax_exp(float x) {
#ifdef __NV_CL_C_VERSION
    return native_power1(x * 1.44269504f);
#else
    return exp2(x * 1.44269504f);
#endif
}

// A function, so that the score's loads are not put behind a branch.
INLINE float masked(float value, int exists) { return exists ? value : -INFINITY; }

// A row of masked scores has a total of zero, and a row with a NaN a total of NaN.
#if ZERO_UNDEFINED
#define NORMALIZED(sums, total) ((total) > 0.0f ? (sums) * (1.0f / (total)) : 0.0f)
#elif SPANNED
#define NORMALIZED(sums, total) ((total) == 0.0f ? 0.0f : (sums) * (1.0f / (total)))
#else
#define NORMALIZED(sums, total) ((sums) * (1.0f / (total)))
#endif

#define VECTOR WITH_LANES(float, LANES)
// Lanes are named singly: Oclgrind's check of uninitialised reads misreads swizzles that change a vector's length.
#define QUARTER(v, a, b, c, d) (float4)(v.s##a, v.s##b, v.s##c, v.s##d)

INLINE float sum_of_lanes(VECTOR all) {
#if LANES == 16
    const float4 four = (QUARTER(all, 0, 1, 2, 3) + QUARTER(all, 8, 9, a, b)) + (QUARTER(all, 4, 5, 6, 7) + QUARTER(all, c, d, e, f));
#else
    const float4 four = all;
#endif
    return (four.x + four.z) + (four.y + four.w);
}

#define OUTPUT_ROW(head, query) (((head) / heads * queries + (query)) * heads + (head) % heads)
INLINE void store_values(PARAMETERS, int head, int query, int col, VECTOR values) {
    epilogue(ARGUMENTS, OUTPUT_ROW(head, query), col, values);
}

// Stores a vector of results, or else returns true: it is then left to `attend_plainly`. The kernels multiply by
// padding, by other queries' keys and by sums that have decayed to zero, and each would turn an infinity into NaN.
INLINE int store_if_finite(PARAMETERS, int head, int query, int col, VECTOR sums, float total) {
    const int is_finite = sum_of_lanes(sums) * 0.0f == 0.0f;
    if (is_finite) store_values(ARGUMENTS, head, query, col, NORMALIZED(sums, total));
    return !is_finite;
}

INLINE float plain_score(PARAMETERS, int head, int query, int key) {
    VECTOR products = 0.0f;
    NO_UNROLL for (int at = 0; at < HEAD_SIZE; at += LANES)
        products += LOAD_Q(ROW_OF(q, head, query) + at) * LOAD_K(ROW_OF(k, head, key) + at);
    return ONE_SCORE(head, query, key, sum_of_lanes(products));
}

// By the definition: a first pass over the keys finds the softmax's maximum and total, and a second adds the values.
INLINE void attend_plainly(PARAMETERS, int head, int query, int col) {
    const int begin = FIRST_KEY(head, query), count = KEY_END(head, query) - begin;
    float top = -INFINITY, total = 0.0f;
    VECTOR sums = 0.0f;
    NO_UNROLL for (int turn = 0; turn < 2 * count && (ZERO_UNDEFINED || total == total); turn++) {
        const int key = begin + (turn < count ? turn : turn - count);
        const float scored = total == total ? plain_score(ARGUMENTS, head, query, key) : NAN;
        const float new_top = MOST(top, scored), weight = exp(scored - SAFE_MAXIMUM(new_top));
        if (turn < count) total = total * exp(top - SAFE_MAXIMUM(new_top)) + weight, top = new_top;
        else sums += NORMALIZED(weight, total) * LOAD_V(ROW_OF(v, head, key) + col);
    }
    store_values(ARGUMENTS, head, query, col, ZERO_UNDEFINED || total == total ? sums : (VECTOR)NAN);
}

#define FINISH(head, query, col, sums, total) \
    if (store_if_finite(ARGUMENTS, head, query, col, sums, total)) attend_plainly(ARGUMENTS, head, query, col)
