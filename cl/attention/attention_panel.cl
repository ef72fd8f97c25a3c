// Attention for CPUs. Each vector lane is a query, so the softmax needs no sums across lanes, and keys
// and values are broadcast. A work-item takes VECTORS x 16 queries of one head.
// A tile of sums is AT_ONCE of those vectors by TILE keys, or by TILE or four of a value's elements.
#define BLOCK (TILE == 6 ? 66 : 64)  // keys between updates of the maximum
#define TRIP (AT_ONCE == 1 ? 4 : 1)  // terms, as in gemm_panel
#define IN_TURN (VECTORS / AT_ONCE)
#define IN_LANE(array, at, lane) ((float *)array[(lane) / (16 * AT_ONCE)][at])[(lane) % (16 * AT_ONCE)]
#define EACH_SUM(count) UNROLL for (int i = 0; i < (count); i++) UNROLL for (int j = 0; j < AT_ONCE; j++)
#define ADD_VALUES(width) { \
    float16 parts[width][AT_ONCE]; \
    EACH_SUM(width) parts[i][j] = 0.0f; \
    UNROLL_BY(TRIP) for (int key = 0; key < count; key++) EACH_SUM(width) parts[i][j] += v_block[key][at + i] * weights[key][j]; \
    EACH_SUM(width) own_sums[at + i][j] = own_sums[at + i][j] * decays[j] + parts[i][j]; \
}

// Subnormal weights count for nothing, and are very slow on some processors.
INLINE float16 weight_of(float16 gap) { return gap < -87.0f ? 0.0f : vector_bounded_exp(gap < -87.0f ? 0.0f : gap); }

KERNEL(attention_panel) {
    UNPACK_ARGUMENTS();
    const int blocks = (queries + VECTORS * 16 - 1) / (VECTORS * 16), head = GLOBAL_ID / blocks;
    const int first_query = GLOBAL_ID % blocks * VECTORS * 16;
    const int k_start = START_OF(k, head), v_start = START_OF(v, head);
    const int count_of_queries = LEAST(VECTORS * 16, queries - first_query), turns = (count_of_queries - 1) / (16 * AT_ONCE) + 1;
    float16 q[IN_TURN][HEAD_SIZE][AT_ONCE], sums[IN_TURN][VALUE_SIZE][AT_ONCE], weights[BLOCK][AT_ONCE];
    float16 top[VECTORS], total[VECTORS];
    float k_block[BLOCK][HEAD_SIZE], v_block[BLOCK][VALUE_SIZE];

    for (int lane = 0; lane < turns * AT_ONCE * 16; lane++) {
        const int q_at = ROW_OF(q, head, LEAST(first_query + lane, queries - 1));
        NO_UNROLL for (int at = 0; at < HEAD_SIZE; at += LANES) {
            float elements[LANES];
            TO_ARRAY(LANES, elements, LOAD_Q(q_at + at));
            UNROLL for (int i = 0; i < LANES; i++) IN_LANE(q, at + i, lane) = elements[i];
        }
    }
    for (int at = 0; at < turns * VALUE_SIZE * AT_ONCE; at++) ((float16 *)sums)[at] = 0.0f;
    for (int j = 0; j < VECTORS; j++) top[j] = -INFINITY, total[j] = 0.0f;

    const int end = KEY_END(head, LEAST(first_query + VECTORS * 16, queries) - 1);
    for (int first = FIRST_KEY(head, first_query); first < end; first += BLOCK) {
        const int count = LEAST(BLOCK, end - first);
        for (int i = 0; i < (count + TILE - 1) / TILE * TILE; i++) {
            const int key = LEAST(first + i, end - 1);
            for (int at = 0; at < HEAD_SIZE; at += LANES)
                TO_ARRAY(LANES, k_block[i] + at, LOAD_K(k_start + TOKEN_AT(k, head, key) + at));
            for (int at = 0; at < VALUE_SIZE; at += LANES)
                TO_ARRAY(LANES, v_block[i] + at, LOAD_V(v_start + TOKEN_AT(v, head, key) + at));
        }
        NO_UNROLL for (int turn = 0; turn < turns; turn++) {
            for (int key = 0; key < count; key += TILE) {
                float16 products[TILE][AT_ONCE];
                EACH_SUM(TILE) products[i][j] = 0.0f;
                NO_UNROLL for (int at = 0; at < HEAD_SIZE; at += MOST(TRIP, 2))
                    UNROLL for (int step = at; step < at + MOST(TRIP, 2); step++)
                        EACH_SUM(TILE) products[i][j] += k_block[key + i][step] * q[turn][step][j];
                EACH_SUM(TILE) weights[key + i][j] = products[i][j];
            }
            float16 decays[AT_ONCE] = {0.0f};
            NO_UNROLL for (int j = 0, own = turn * AT_ONCE; j < AT_ONCE && own * 16 < count_of_queries; j++, own++) {
                float16 new_top = top[own];
                for (int key = 0; key < count; key++) {
                    weights[key][j] = score(ARGUMENTS, head, first_query + own * 16, first + key, weights[key][j]);
                    new_top = MOST(new_top, weights[key][j]);
                }
                const float16 base = SAFE_MAXIMUM(new_top);
                float16 added = 0.0f;
                for (int key = 0; key < count; key++) added += weights[key][j] = weight_of(weights[key][j] - base);
                decays[j] = weight_of(top[own] - base);
                top[own] = new_top;
                total[own] = total[own] * decays[j] + added;
            }
            float16 (*own_sums)[AT_ONCE] = sums[turn];
            int at = 0;
            NO_UNROLL for (; TILE > 4 && at < VALUE_SIZE / 12 * 12; at += TILE) ADD_VALUES(TILE)
            NO_UNROLL for (; at < VALUE_SIZE; at += LEAST(TILE, 4)) ADD_VALUES(LEAST(TILE, 4))
        }
    }
    for (int lane = 0; lane < count_of_queries; lane++)
        NO_UNROLL for (int at = 0; at < VALUE_SIZE; at += LANES) {
            float elements[LANES];
            UNROLL for (int i = 0; i < LANES; i++) elements[i] = IN_LANE(sums, at + i, lane);
            FINISH(head, first_query + lane, at, FROM_ARRAY(LANES, elements), ((float *)total)[lane]);
        }
}
