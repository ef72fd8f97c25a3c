// Attention for any GPU when there are very few queries, as in decoding. A group takes one query of one head,
// and GROUP_SIZE keys at a time.
#define HEAD_QUADS (HEAD_SIZE / 4)
#define VALUE_QUADS (VALUE_SIZE / 4)
#define SLICES (GROUP_SIZE / VALUE_QUADS)  // work-items that have the same quad of the values

KERNEL(attention_vector) {
    UNPACK_ARGUMENTS();
    __local float4 q[HEAD_QUADS], shares[GROUP_SIZE];
    __local float weights[GROUP_SIZE], tops[16];
    const int me = LOCAL_ID, head = GROUP_ID / queries, query = GROUP_ID % queries;
    const int k_start = ROW_OF(k, head, 0), v_start = ROW_OF(v, head, 0), end = KEY_END(head, query);
    const int slice = me / VALUE_QUADS, quad = me % VALUE_QUADS;
    for (int at = me; at < HEAD_QUADS; at += GROUP_SIZE) q[at] = LOAD_Q(ROW_OF(q, head, query) + 4 * at);
    float4 sums = 0.0f;
    float top = -INFINITY, total = 0.0f;
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int first = FIRST_KEY(head, query); first < end; first += GROUP_SIZE) {
        const int count = LEAST(GROUP_SIZE, end - first);
        // Four neighbours share a key, so that together they read whole sectors.
        for (int at = me; at < 4 * count; at += GROUP_SIZE) {
            float4 products = 0.0f;
            UNROLL for (int part = 0; part < HEAD_QUADS; part += 4)
                if (part + me % 4 < HEAD_QUADS)
                    products += q[part + me % 4] * LOAD_K(k_start + (first + at / 4) * k_token_stride + 4 * (part + me % 4));
            ((__local float *)shares)[at] = (products.x + products.y) + (products.z + products.w);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        const float4 parts = shares[LEAST(me, count - 1)];
        const float scored = score(ARGUMENTS, head, query, first + LEAST(me, count - 1), (parts.x + parts.y) + (parts.z + parts.w));
        weights[me] = scored;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < 16) {
            float highest = top;
            UNROLL for (int key = 0; key < GROUP_SIZE; key += 16) highest = MOST(highest, weights[key + me]);
            tops[me] = highest;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        float new_top = tops[0];
        UNROLL for (int other = 1; other < 16; other++) new_top = MOST(new_top, tops[other]);
        const float base = SAFE_MAXIMUM(new_top), decay = exp(top - base);
        weights[me] = exp(scored - base);
        barrier(CLK_LOCAL_MEM_FENCE);
        float4 recent = 0.0f;
        float added = 0.0f;
        UNROLL_BY(4) for (int key = slice; key < count; key += SLICES) {
            recent += weights[key] * LOAD_V(v_start + (first + key) * v_token_stride + 4 * quad);
            added += weights[key];
        }
        top = new_top, total = total * decay + added, sums = sums * decay + recent;
    }

    barrier(CLK_LOCAL_MEM_FENCE);
    shares[me] = sums, weights[me] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice > 0) return;
    for (int other = 1; other < SLICES; other++) sums += shares[other * VALUE_QUADS + me], total += weights[other * VALUE_QUADS + me];
    FINISH(head, query, 4 * me, sums, total);
}
