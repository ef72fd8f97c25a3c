// Attention for any GPU: a work-item keeps one query and its sums in registers, and takes BLOCK keys at
// a time. Neighbours read the same keys, which the cache serves once. TEAM work-items share a query's keys.
// Where registers are few, it has only one of SLICES of the values, and reads the query again for each block.
#define BLOCK 4
#define OWN_QUADS (VALUE_SIZE / 4 / SLICES)
#define GROUP_QUERIES (GROUP_SIZE / TEAM)

KERNEL(attention_register) {
    UNPACK_ARGUMENTS();
    const uint blocks = (queries + GROUP_QUERIES - 1) / GROUP_QUERIES, me = LOCAL_ID;
    const int head = GROUP_ID / SLICES / blocks, left = GROUP_ID % SLICES * 4 * OWN_QUADS, member = me / GROUP_QUERIES;
    const int wanted = GROUP_ID / SLICES % blocks * GROUP_QUERIES + me % GROUP_QUERIES;
    const int query = LEAST(wanted, queries - 1);
    const int q_start = ROW_OF(q, head, query), k_start = START_OF(k, head), v_start = START_OF(v, head) + left;

#if KEEPS_QUERY
    float4 q[HEAD_SIZE / 4];
    UNROLL for (int at = 0; at < HEAD_SIZE / 4; at++) q[at] = LOAD_Q(q_start + 4 * at);
#define EACH_QUAD_OF_Q UNROLL
#define QUAD_OF_Q(at) q[at]
#else
#define EACH_QUAD_OF_Q NO_UNROLL
#define QUAD_OF_Q(at) LOAD_Q(q_start + 4 * (at))
#endif
    float4 sums[OWN_QUADS];
    UNROLL for (int at = 0; at < OWN_QUADS; at++) sums[at] = 0.0f;
    float top = -INFINITY, total = 0.0f;
    const int end = KEY_END(head, query);
    for (int first = FIRST_KEY(head, query) + member * BLOCK; first < end; first += TEAM * BLOCK) {
        float scores[BLOCK], new_top = top;
        UNROLL for (int i = 0; i < BLOCK; i++) scores[i] = 0.0f;
        EACH_QUAD_OF_Q for (int at = 0; at < HEAD_SIZE / 4; at++) {
            const float4 a = QUAD_OF_Q(at);
            UNROLL for (int i = 0; i < BLOCK; i++) {
                const float4 k = LOAD_K(k_start + TOKEN_AT(k, head, LEAST(first + i, end - 1)) + 4 * at);
                scores[i] = scores[i] + a.x * k.x + a.y * k.y + a.z * k.z + a.w * k.w;
            }
        }
        UNROLL for (int i = 0; i < BLOCK; i++) {
            scores[i] = masked(score(ARGUMENTS, head, query, LEAST(first + i, end - 1), scores[i]), first + i < end);
            new_top = MOST(new_top, scores[i]);
        }
        const float base = SAFE_MAXIMUM(new_top), decay = softmax_exp(top - base);
        top = new_top;
        total *= decay;
        UNROLL for (int at = 0; at < OWN_QUADS; at++) sums[at] *= decay;
        UNROLL for (int i = 0; i < BLOCK; i++) {
            const float weight = softmax_exp(scores[i] - base);
            const int v_at = v_start + TOKEN_AT(v, head, LEAST(first + i, end - 1));
            total += weight;
            UNROLL for (int at = 0; at < OWN_QUADS; at++) sums[at] += weight * LOAD_V(v_at + 4 * at);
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
        total += team[other * GROUP_QUERIES].y * softmax_exp(team[other * GROUP_QUERIES].x - base);
    const float decay = softmax_exp(top - base);
    UNROLL for (int at = 0; at < OWN_QUADS; at++) {
        barrier(CLK_LOCAL_MEM_FENCE);
        shares[me] = sums[at] * decay;
        barrier(CLK_LOCAL_MEM_FENCE);
        sums[at] = team[0];
        UNROLL for (int other = 1; other < TEAM; other++) sums[at] += team[other * GROUP_QUERIES];
    }
#endif
    if (member > 0 || wanted >= queries) return;
    uint spoiled = 0;
    UNROLL for (int at = 0; at < OWN_QUADS; at++)
        spoiled |= (uint)store_if_finite(ARGUMENTS, head, query, left + 4 * at, sums[at], total) << at % 32;
    EACH_SPOILED(at, OWN_QUADS, spoiled) attend_plainly(ARGUMENTS, head, query, left + 4 * at);
}
