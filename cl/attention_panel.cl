// Attention for CPUs. Each vector lane is a query, so the softmax needs no sums across lanes, and keys
// and values are broadcast. A work-item takes VECTORS x 16 queries of one head.
#define BLOCK 64  // keys between updates of the maximum
#define EACH_VECTOR UNROLL for (int j = 0; j < VECTORS; j++)
#define EACH_OF_FOUR UNROLL for (int i = 0; i < 4; i++)

KERNEL(1) void attention_panel(PARAMETERS) {
    const int blocks = (queries + VECTORS * 16 - 1) / (VECTORS * 16), head = get_global_id(0) / blocks;
    const int first_query = get_global_id(0) % blocks * VECTORS * 16;
    const int k_start = ROW_OF(k, head, 0), v_start = ROW_OF(v, head, 0);
    float16 q[HEAD_SIZE][VECTORS], sums[VALUE_SIZE][VECTORS], weights[BLOCK][VECTORS];
    float16 top[VECTORS], total[VECTORS];
    float k_block[BLOCK][HEAD_SIZE], v_block[BLOCK][VALUE_SIZE];

    for (int lane = 0; lane < VECTORS * 16; lane++) {
        const int q_at = ROW_OF(q, head, LEAST(first_query + lane, queries - 1));
        NO_UNROLL for (int at = 0; at < HEAD_SIZE; at += LANES) {
            float elements[LANES];
            TO_ARRAY(LANES, elements, LOAD_Q(q_at + at));
            UNROLL for (int i = 0; i < LANES; i++) ((float *)q[at + i])[lane] = elements[i];
        }
    }
    for (int at = 0; at < VALUE_SIZE; at++) EACH_VECTOR sums[at][j] = 0.0f;
    EACH_VECTOR top[j] = -INFINITY, total[j] = 0.0f;

    const int end = KEY_END(head, LEAST(first_query + VECTORS * 16, queries) - 1);
    for (int first = FIRST_KEY(head, first_query); first < end; first += BLOCK) {
        const int count = LEAST(BLOCK, end - first);
        for (int i = 0; i < ((count + 3) & ~3); i++) {
            const int key = LEAST(first + i, end - 1);
            for (int at = 0; at < HEAD_SIZE; at += LANES)
                TO_ARRAY(LANES, k_block[i] + at, LOAD_K(k_start + key * k_token_stride + at));
            for (int at = 0; at < VALUE_SIZE; at += LANES)
                TO_ARRAY(LANES, v_block[i] + at, LOAD_V(v_start + key * v_token_stride + at));
        }
        for (int key = 0; key < count; key += 4) {
            float16 products[4][VECTORS];
            EACH_OF_FOUR EACH_VECTOR products[i][j] = 0.0f;
            NO_UNROLL for (int at = 0; at < HEAD_SIZE; at++)
                EACH_OF_FOUR EACH_VECTOR products[i][j] += k_block[key + i][at] * q[at][j];
            EACH_OF_FOUR EACH_VECTOR weights[key + i][j] = products[i][j];
        }
        NO_UNROLL for (int j = 0; j < VECTORS && first_query + j * 16 < queries; j++) {
            float16 new_top = top[j];
            for (int key = 0; key < count; key++) {
                weights[key][j] = score(ARGUMENTS, head, first_query + j * 16, first + key, weights[key][j]);
                new_top = MOST(new_top, weights[key][j]);
            }
            const float16 base = SAFE_MAXIMUM(new_top), decay = vector_exp(top[j] - base);
            float16 added = 0.0f;
            for (int key = 0; key < count; key++) {
                const float16 gap = weights[key][j] - base;
                // Subnormal weights count for nothing, and are very slow on some processors.
                const int16 negligible = gap < -80.0f;
                added += weights[key][j] = negligible ? 0.0f : vector_exp(negligible ? 0.0f : gap);
            }
            top[j] = new_top;
            total[j] = total[j] * decay + added;
            for (int at = 0; at < VALUE_SIZE; at++) sums[at][j] *= decay;
        }
        for (int at = 0; at < VALUE_SIZE; at += 4) {
            float16 parts[4][VECTORS];
            EACH_OF_FOUR EACH_VECTOR parts[i][j] = sums[at + i][j];
            NO_UNROLL for (int key = 0; key < count; key++)
                EACH_OF_FOUR EACH_VECTOR parts[i][j] += v_block[key][at + i] * weights[key][j];
            EACH_OF_FOUR EACH_VECTOR sums[at + i][j] = parts[i][j];
        }
    }
    for (int lane = 0; lane < LEAST(VECTORS * 16, queries - first_query); lane++)
        NO_UNROLL for (int at = 0; at < VALUE_SIZE; at += LANES) {
            float elements[LANES];
            UNROLL for (int i = 0; i < LANES; i++) elements[i] = ((float *)sums[at + i])[lane];
            EPILOGUE(head, first_query + lane, at, NORMALIZED(FROM_ARRAY(LANES, elements), ((float *)total)[lane]));
        }
}
