// Attention through local memory, for desktop GPUs. A group takes TILE queries against TILE keys at a
// time. Eight work-items share each of ITEM_QUERIES queries: four keys each, then an eighth of the sums.
#define TILE 32
#define DOWN (TILE / ITEM_QUERIES)
#define HEAD_QUADS (HEAD_SIZE / 4)
#define VALUE_QUADS (VALUE_SIZE / 4)
#define MY_QUADS ((VALUE_QUADS + 7) / 8)
#define PITCH (MOST(HEAD_QUADS, VALUE_QUADS) | 1)  // odd, so that neighbouring rows lie in different banks
#define WEIGHT_PITCH (TILE / 4 + 1)
#if ITEM_QUERIES > 1
#define QUADS_AT_ONCE 4
#define KEYS_AT_ONCE 2
#else
#define QUADS_AT_ONCE 1
#define KEYS_AT_ONCE 1
#endif
#define EACH_QUERY UNROLL for (int i = 0; i < ITEM_QUERIES; i++)
#define QUERY (my_row + i * DOWN)

// Tokens past the end repeat the last one.
#define STAGE(tile, load, name, first, tokens, quads) \
    UNROLL for (int pass = 0; pass < (TILE * (quads) + GROUP_SIZE - 1) / GROUP_SIZE; pass++) { \
        const int at = LEAST(pass * GROUP_SIZE + me, TILE * (quads) - 1), row = at / (quads), quad = at % (quads); \
        const float4 loaded = load(name##_start + LEAST((first) + row, (tokens) - 1) * name##_token_stride + 4 * quad); \
        if (at == pass * GROUP_SIZE + me) tile[row * PITCH + quad] = loaded; \
    }

KERNEL(attention_tiled) {
    UNPACK_ARGUMENTS();
    __local float4 kv_tile[TILE * PITCH], weights[TILE * WEIGHT_PITCH];
    __local float shares[TILE][8];
    const uint blocks = (queries + TILE - 1) / TILE;
    const int head = GROUP_ID / blocks, first_query = GROUP_ID % blocks * TILE;
    const int me = LOCAL_ID, my_row = me / 8, member = me % 8;
    const int q_start = ROW_OF(q, head, 0), k_start = ROW_OF(k, head, 0), v_start = ROW_OF(v, head, 0);

    float4 sums[ITEM_QUERIES][MY_QUADS], earlier[ITEM_QUERIES][MY_QUADS];  // with LONG_SUMS, those of the tiles before
    float top[ITEM_QUERIES], total[ITEM_QUERIES];
    EACH_QUERY {
        top[i] = -INFINITY, total[i] = 0.0f;
        UNROLL for (int j = 0; j < MY_QUADS; j++) sums[i][j] = earlier[i][j] = 0.0f;
    }
#if ITEM_QUERIES > 1
    __local float4 q_tile[TILE * PITCH];
    STAGE(q_tile, LOAD_Q, q, first_query, queries, HEAD_QUADS)
#define QUAD_OF_Q(quad) q_tile[QUERY * PITCH + (quad)]
#else
#define QUAD_OF_Q(quad) LOAD_Q(q_start + LEAST(first_query + QUERY, queries - 1) * q_token_stride + 4 * (quad))
#endif
    const int end = KEY_END(head, LEAST(first_query + TILE, queries) - 1);
    for (int first = FIRST_KEY(head, first_query); first < end; first += TILE) {
        STAGE(kv_tile, LOAD_K, k, first, end, HEAD_QUADS)
        barrier(CLK_LOCAL_MEM_FENCE);
        float scores[ITEM_QUERIES][4];
        EACH_QUERY UNROLL for (int j = 0; j < 4; j++) scores[i][j] = 0.0f;
        UNROLL_BY(QUADS_AT_ONCE) for (int quad = 0; quad < HEAD_QUADS; quad++) {
            float4 k[4];
            UNROLL for (int j = 0; j < 4; j++) k[j] = kv_tile[(member + 8 * j) * PITCH + quad];
            EACH_QUERY {
                const float4 q = QUAD_OF_Q(quad);
                UNROLL for (int j = 0; j < 4; j++)
                    scores[i][j] = scores[i][j] + q.x * k[j].x + q.y * k[j].y + q.z * k[j].z + q.w * k[j].w;
            }
        }
        EACH_QUERY {
            float highest = top[i];
            UNROLL for (int j = 0; j < 4; j++) {
                const int query = LEAST(first_query + QUERY, queries - 1), key = first + member + 8 * j;
                const float scored = score(ARGUMENTS, head, query, LEAST(key, keys - 1), scores[i][j]);
                scores[i][j] = key < keys ? scored : -INFINITY;
                highest = MOST(highest, scores[i][j]);
            }
            shares[QUERY][member] = highest;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        STAGE(kv_tile, LOAD_V, v, first, end, VALUE_QUADS)
        EACH_QUERY {
            float new_top = shares[QUERY][0];
            UNROLL for (int other = 1; other < 8; other++) new_top = MOST(new_top, shares[QUERY][other]);
            const float base = SAFE_MAXIMUM(new_top), decay = exp(top[i] - base);
            const float4 mine = exp((float4)(scores[i][0], scores[i][1], scores[i][2], scores[i][3]) - base);
            weights[QUERY * WEIGHT_PITCH + member] = mine;
            top[i] = new_top;
            total[i] = total[i] * decay + ((mine.x + mine.y) + (mine.z + mine.w));
            UNROLL for (int j = 0; j < MY_QUADS; j++) {
                if (LONG_SUMS) earlier[i][j] = (earlier[i][j] + sums[i][j]) * decay;
                sums[i][j] = LONG_SUMS ? 0.0f : sums[i][j] * decay;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL_BY(KEYS_AT_ONCE) for (int other = 0; other < 8; other++)
            UNROLL for (int j = 0; j < MY_QUADS; j++) {
                __local const float4 *v = kv_tile + other * PITCH + LEAST(member + 8 * j, VALUE_QUADS - 1);
                const float4 v0 = v[0], v1 = v[8 * PITCH], v2 = v[16 * PITCH], v3 = v[24 * PITCH];
                EACH_QUERY {
                    const float4 weight = weights[QUERY * WEIGHT_PITCH + other];
                    sums[i][j] = sums[i][j] + weight.x * v0 + weight.y * v1 + weight.z * v2 + weight.w * v3;
                }
            }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    EACH_QUERY UNROLL for (int j = 0; j < MY_QUADS * LONG_SUMS; j++) sums[i][j] += earlier[i][j];
    EACH_QUERY shares[QUERY][member] = total[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    uint spoiled = 0;
    EACH_QUERY {
        float whole = 0.0f;
        UNROLL for (int other = 0; other < 8; other++) whole += shares[QUERY][other];
        UNROLL for (int j = 0; j < MY_QUADS; j++)
            if (first_query + QUERY < queries && member + 8 * j < VALUE_QUADS)
                spoiled |= (uint)store_if_finite(ARGUMENTS, head, first_query + QUERY, 4 * (member + 8 * j), sums[i][j], whole) << (i * MY_QUADS + j);
    }
    EACH_SPOILED(at, ITEM_QUERIES * MY_QUADS, spoiled)
        attend_plainly(ARGUMENTS, head, first_query + my_row + at / MY_QUADS * DOWN, 4 * (member + at % MY_QUADS * 8));
}
