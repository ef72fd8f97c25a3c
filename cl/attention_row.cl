// Attention for CPUs when there are very few queries, as in decoding. A work-item takes one query of one
// head. Vector lanes run along the head, and in the softmax along the keys.
#define BLOCK 64  // keys between updates of the maximum

INLINE float sum_of_lanes(RESULT all) {
    const float4 four = ((float4)(all.s0, all.s1, all.s2, all.s3) + (float4)(all.s4, all.s5, all.s6, all.s7)) +
                        ((float4)(all.s8, all.s9, all.sa, all.sb) + (float4)(all.sc, all.sd, all.se, all.sf));
    return (four.x + four.z) + (four.y + four.w);
}

KERNEL(1) void attention_row(PARAMETERS) {
    const int head = get_global_id(0) / queries, query = get_global_id(0) % queries;
    const int k_start = ROW_OF(k, head, 0), v_start = ROW_OF(v, head, 0);
    RESULT q[HEAD_SIZE / LANES], sums[VALUE_SIZE / LANES];
    UNROLL for (int at = 0; at < HEAD_SIZE / LANES; at++) q[at] = LOAD_Q(ROW_OF(q, head, query) + at * LANES);
    UNROLL for (int at = 0; at < VALUE_SIZE / LANES; at++) sums[at] = 0.0f;
    float top = -INFINITY, total = 0.0f;

    for (int first = 0; first < keys; first += BLOCK) {
        const int count = LEAST(BLOCK, keys - first);
        float weights[BLOCK], new_top = top;
        for (int key = 0; key < count; key++) {
            RESULT products = 0.0f;
            UNROLL for (int at = 0; at < HEAD_SIZE / LANES; at++)
                products += q[at] * LOAD_K(k_start + (first + key) * k_token_stride + at * LANES);
            weights[key] = score(ARGUMENTS, head, query, first + key, sum_of_lanes(products));
            new_top = MOST(new_top, weights[key]);
        }
        for (int key = count; key < ((count + 15) & ~15); key++) weights[key] = -INFINITY;
        const float base = SAFE_MAXIMUM(new_top), decay = vector_exp((float16)(top - base)).s0;
        for (int key = 0; key < count; key += 16) {
            const float16 gap = FROM_ARRAY(16, weights + key) - base;
            // Subnormal weights count for nothing, and are very slow on some processors.
            const int16 negligible = gap < -80.0f;
            TO_ARRAY(16, weights + key, negligible ? 0.0f : vector_exp(negligible ? 0.0f : gap));
        }
        float added = 0.0f;
        UNROLL for (int at = 0; at < VALUE_SIZE / LANES; at++) sums[at] *= decay;
        for (int key = 0; key < count; key++) {
            added += weights[key];
            UNROLL for (int at = 0; at < VALUE_SIZE / LANES; at++)
                sums[at] += weights[key] * LOAD_V(v_start + (first + key) * v_token_stride + at * LANES);
        }
        top = new_top;
        total = total * decay + added;
    }
    NO_UNROLL for (int at = 0; at < VALUE_SIZE / LANES; at++) EPILOGUE(head, query, at * LANES, NORMALIZED(sums[at], total));
}
