// Attention for any GPU: a work-item keeps one query and its sums in registers, and takes BLOCK keys at
// a time. Neighbours read the same keys, which the cache serves once. TEAM work-items share a query's keys.
#define BLOCK 4
#define GROUP_QUERIES (GROUP_SIZE / TEAM)

KERNEL(attention_register) {
    UNPACK_ARGUMENTS();
    const uint blocks = (queries + GROUP_QUERIES - 1) / GROUP_QUERIES, me = LOCAL_ID;
    const int head = GROUP_ID / blocks, member = me / GROUP_QUERIES;
    const int wanted = GROUP_ID % blocks * GROUP_QUERIES + me % GROUP_QUERIES;
    const int query = LEAST(wanted, queries - 1), k_start = ROW_OF(k, head, 0), v_start = ROW_OF(v, head, 0);

    float4 q[HEAD_SIZE / 4], sums[VALUE_SIZE / 4];
    UNROLL for (int at = 0; at < HEAD_SIZE / 4; at++) q[at] = LOAD_Q(ROW_OF(q, head, query) + 4 * at);
    UNROLL for (int at = 0; at < VALUE_SIZE / 4; at++) sums[at] = 0.0f;
    float top = -INFINITY, total = 0.0f;
    const int end = KEY_END(head, query);
    for (int first = FIRST_KEY(head, query) + member * BLOCK; first < end; first += TEAM * BLOCK) {
        float scores[BLOCK], new_top = top;
        UNROLL for (int i = 0; i < BLOCK; i++) {
            const int key = LEAST(first + i, end - 1);
            float4 products = 0.0f;
            UNROLL for (int at = 0; at < HEAD_SIZE / 4; at++)
                products += q[at] * LOAD_K(k_start + key * k_token_stride + 4 * at);
            const float product = (products.x + products.y) + (products.z + products.w);
            scores[i] = first + i < end ? score(ARGUMENTS, head, query, key, product) : -INFINITY;
            new_top = MOST(new_top, scores[i]);
        }
        const float base = SAFE_MAXIMUM(new_top), decay = exp(top - base);
        top = new_top;
        total *= decay;
        UNROLL for (int at = 0; at < VALUE_SIZE / 4; at++) sums[at] *= decay;
        UNROLL for (int i = 0; i < BLOCK; i++) {
            const float weight = exp(scores[i] - base);
            const int v_at = v_start + LEAST(first + i, end - 1) * v_token_stride;
            total += weight;
            UNROLL for (int at = 0; at < VALUE_SIZE / 4; at++) sums[at] += weight * LOAD_V(v_at + 4 * at);
        }
    }
#if TEAM > 1
    __local float4 shares[GROUP_SIZE];
    __local float4 *team = shares + me % GROUP_QUERIES;
    shares[me] = (float4)(top, total, 0.0f, 0.0f);
    barrier(CLK_LOCAL_MEM_FENCE);
    float base = top;
    for (int other = 0; other < TEAM; other++) base = MOST(base, team[other * GROUP_QUERIES].x);
    base = SAFE_MAXIMUM(base);
    total = 0.0f;
    for (int other = 0; other < TEAM; other++)
        total += team[other * GROUP_QUERIES].y * exp(team[other * GROUP_QUERIES].x - base);
    const float decay = exp(top - base);
#endif
    uint spoiled = 0;
    UNROLL for (int at = 0; at < VALUE_SIZE / 4; at++) {
#if TEAM > 1
        barrier(CLK_LOCAL_MEM_FENCE);
        shares[me] = sums[at] * decay;
        barrier(CLK_LOCAL_MEM_FENCE);
        sums[at] = team[0];
        UNROLL for (int other = 1; other < TEAM; other++) sums[at] += team[other * GROUP_QUERIES];
#endif
        if (member == 0 && wanted < queries) spoiled |= (uint)store_if_finite(ARGUMENTS, head, query, 4 * at, sums[at], total) << at % 32;
    }
    EACH_SPOILED(at, VALUE_SIZE / 4, spoiled) attend_plainly(ARGUMENTS, head, query, 4 * at);
}
