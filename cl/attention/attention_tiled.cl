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

// With HALF_SUMS the tiles hold halves. Weights are then relative to their own tile's top, so that few underflow.
#if HALF_SUMS
#define QUAD uint2
#define QUAD_AT(name) HALVES_OF_##name
#define TO_QUAD bits_of_halves
#define DOT Pair
#define NO_DOT as_pair(0)
#define ADD_DOT(sum, a, b) sum = add_product(add_product(sum, as_pair((a).x), as_pair((b).x)), as_pair((a).y), as_pair((b).y))
// An overflow becomes NaN, which sends the query to `attend_plainly`.
INLINE float total_of_dot(DOT dot) { return total_of_pair(dot) * 0.0f + total_of_pair(dot); }
#define DOT_QUADS (HALF_TERMS / 2)
#else
#define QUAD float4
#define QUAD_AT(name) LOAD_##name
#define TO_QUAD
#define DOT float
#define NO_DOT 0.0f
#define ADD_DOT(sum, a, b) sum = sum + (a).x * (b).x + (a).y * (b).y + (a).z * (b).z + (a).w * (b).w
#define total_of_dot
#define DOT_QUADS HEAD_QUADS
#endif

// Tokens past the end repeat the last one.
#define STAGE(tile, load, name, first, tokens, quads) \
    UNROLL for (int pass = 0; pass < (TILE * (quads) + GROUP_SIZE - 1) / GROUP_SIZE; pass++) { \
        const int at = LEAST(pass * GROUP_SIZE + me, TILE * (quads) - 1), row = at / (quads), quad = at % (quads); \
        const QUAD loaded = load(name##_start + TOKEN_AT(name, head, LEAST((first) + row, (tokens) - 1)) + 4 * quad); \
        if (at == pass * GROUP_SIZE + me) tile[row * PITCH + quad] = loaded; \
    }

KERNEL(attention_tiled) {
    UNPACK_ARGUMENTS();
    __local QUAD kv_tile[TILE * PITCH], weights[TILE * WEIGHT_PITCH];
    __local float shares[TILE][8];
    const uint blocks = (queries + TILE - 1) / TILE;
    const int head = GROUP_ID / blocks, first_query = GROUP_ID % blocks * TILE;
    const int me = LOCAL_ID, my_row = me / 8, member = me % 8;
    const int q_start = START_OF(q, head), k_start = START_OF(k, head), v_start = START_OF(v, head);

    float4 sums[ITEM_QUERIES][MY_QUADS], earlier[ITEM_QUERIES][MY_QUADS];  // with LONG_SUMS, those of the tiles before
    float top[ITEM_QUERIES], total[ITEM_QUERIES];
    EACH_QUERY {
        top[i] = -INFINITY, total[i] = 0.0f;
        UNROLL for (int j = 0; j < MY_QUADS; j++) sums[i][j] = earlier[i][j] = 0.0f;
    }
#if ITEM_QUERIES > 1
    __local QUAD q_tile[TILE * PITCH];
    STAGE(q_tile, QUAD_AT(Q), q, first_query, queries, HEAD_QUADS)
#define QUAD_OF_Q(quad) q_tile[QUERY * PITCH + (quad)]
#else
#define QUAD_OF_Q(quad) QUAD_AT(Q)(q_start + LEAST(first_query + QUERY, queries - 1) * q_token_stride + 4 * (quad))
#endif
    const int end = KEY_END(head, LEAST(first_query + TILE, queries) - 1);
    for (int first = FIRST_KEY(head, first_query); first < end; first += TILE) {
        STAGE(kv_tile, QUAD_AT(K), k, first, end, HEAD_QUADS)
        barrier(CLK_LOCAL_MEM_FENCE);
        float scores[ITEM_QUERIES][4];
        UNROLL for (int from = 0; from < HEAD_QUADS; from += DOT_QUADS) {
            DOT dots[ITEM_QUERIES][4];
            EACH_QUERY UNROLL for (int j = 0; j < 4; j++) dots[i][j] = NO_DOT;
            UNROLL_BY(QUADS_AT_ONCE) for (int quad = from; quad < LEAST(from + DOT_QUADS, HEAD_QUADS); quad++) {
                QUAD k[4];
                UNROLL for (int j = 0; j < 4; j++) k[j] = kv_tile[(member + 8 * j) * PITCH + quad];
                EACH_QUERY {
                    const QUAD q = QUAD_OF_Q(quad);
                    UNROLL for (int j = 0; j < 4; j++) ADD_DOT(dots[i][j], q, k[j]);
                }
            }
            EACH_QUERY UNROLL for (int j = 0; j < 4; j++) scores[i][j] = from ? scores[i][j] + total_of_dot(dots[i][j]) : total_of_dot(dots[i][j]);
        }
#define KEY (first + member + 8 * j)
        REPEAT(ITEM_QUERIES, i, REPEAT(4, j, scores[i][j] = masked(
            score(ARGUMENTS, head, LEAST(first_query + QUERY, queries - 1), LEAST(KEY, keys - 1), scores[i][j]), KEY < keys)))
        EACH_QUERY shares[QUERY][member] = MOST(MOST(scores[i][0], scores[i][1]), MOST(scores[i][2], scores[i][3]));
        barrier(CLK_LOCAL_MEM_FENCE);

        STAGE(kv_tile, QUAD_AT(V), v, first, end, VALUE_QUADS)
        float gains[ITEM_QUERIES];
        EACH_QUERY {
            float tile_top = shares[QUERY][0];
            UNROLL for (int other = 1; other < 8; other++) tile_top = MOST(tile_top, shares[QUERY][other]);
            const float new_top = MOST(top[i], tile_top), base = SAFE_MAXIMUM(new_top), decay = softmax_exp(top[i] - base);
            gains[i] = HALF_SUMS ? softmax_exp(tile_top - base) : 1.0f;
#define WEIGHT(j) softmax_exp(scores[i][j] - (HALF_SUMS ? SAFE_MAXIMUM(tile_top) : base))
            const float4 mine = (float4)(WEIGHT(0), WEIGHT(1), WEIGHT(2), WEIGHT(3));
            weights[QUERY * WEIGHT_PITCH + member] = TO_QUAD(mine);
            top[i] = new_top;
            total[i] = total[i] * decay + ((mine.x + mine.y) + (mine.z + mine.w)) * gains[i];
            UNROLL for (int j = 0; j < MY_QUADS; j++) {
                if (LONG_SUMS) earlier[i][j] = (earlier[i][j] + sums[i][j]) * decay;
                sums[i][j] = LONG_SUMS ? 0.0f : sums[i][j] * decay;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
#if HALF_SUMS
        Pair parts[ITEM_QUERIES][MY_QUADS][2];
        EACH_QUERY UNROLL for (int j = 0; j < MY_QUADS; j++) parts[i][j][0] = parts[i][j][1] = as_pair(0);
#endif
        UNROLL_BY(KEYS_AT_ONCE) for (int other = 0; other < 8; other++)
            UNROLL for (int j = 0; j < MY_QUADS; j++) {
                QUAD v[4];
                UNROLL for (int key = 0; key < 4; key++) v[key] = kv_tile[(other + 8 * key) * PITCH + LEAST(member + 8 * j, VALUE_QUADS - 1)];
                EACH_QUERY {
                    const QUAD weight = weights[QUERY * WEIGHT_PITCH + other];
                    UNROLL for (int key = 0; key < 4; key++) {
#if HALF_SUMS
                        const Pair both = as_pair(key < 2 ? weight.x : weight.y), twice = key % 2 ? both.yy : both.xx;
                        parts[i][j][0] = add_product(parts[i][j][0], twice, as_pair(v[key].x));
                        parts[i][j][1] = add_product(parts[i][j][1], twice, as_pair(v[key].y));
#else
                        sums[i][j] += LANE_OF(weight, key) * v[key];
#endif
                    }
                }
            }
#if HALF_SUMS
        EACH_QUERY UNROLL for (int j = 0; j < MY_QUADS; j++) sums[i][j] += gains[i] * floats_of_pairs(parts[i][j][0], parts[i][j][1]);
#endif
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
