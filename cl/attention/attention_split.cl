// Attention on GPUs when there are very few queries, as in decoding. A group takes one query of HEADS heads that share
// their keys. A TEAM of work-items shares a key and keeps a softmax of its own. `splits` groups share the keys.
// With JOINS, the one that ends last joins their results; otherwise attention_join does.
#define HEAD_QUADS (HEAD_SIZE / 4)
#define TEAMS (GROUP_SIZE / TEAM)
#define SHUFFLED LEAST(SUB_GROUP, TEAM)
#define SHARES (TEAM / SHUFFLED)    // of a product, which meet in local memory
#define BAND MOST(SUB_GROUP, TEAM)  // work-items that leave one partial result
#define EACH_HEAD UNROLL for (int h = 0; h < HEADS; h++)
#define EACH_KEY UNROLL for (int i = 0; i < AT_ONCE; i++)
#define OWN(quads) (((quads) + TEAM - 1) / TEAM)
#define EACH_QUAD(quads) UNROLL for (int j = 0; j < OWN(quads); j++)
#define QUAD(quads) LEAST(TEAM * j + member, (quads) - 1)
#define EACH_RESULT NO_UNROLL for (int at = me; at < HEADS * VALUE_QUADS; at += GROUP_SIZE)

#if HOLDS_HALVES
#define HELD uint2
#define HOLD(name) HALVES_OF_##name
#define FLOATS_HELD halves_of
#else
#define HELD float4
#define HOLD(name) LOAD_##name
#define FLOATS_HELD
#endif

typedef struct { float4 partial[GROUP_SIZE / BAND][HEADS * PITCH]; float shares[SHARES > 1 ? HEADS * AT_ONCE * TEAMS * SHARES : 1]; int is_last; } Shared;

FOUR_WAVES KERNEL(attention_split) {
    UNPACK_ARGUMENTS();
    LOCAL_MEMORY(shared);
    const int me = LOCAL_ID, member = LOCAL_ID % TEAM, team = LOCAL_ID / TEAM;
    const int task = GROUP_ID / (uint)splits, split = GROUP_ID - task * splits;
    const int first_head = task / queries * HEADS, query = task % queries;
    const int k_start = START_OF(k, first_head), v_start = START_OF(v, first_head), q_start = ROW_OF(q, first_head, query);
    // Unless there is a window, these are the group's first keys. Two work-items ask for each.
    const int likely = (keys + splits - 1) / splits, early = LEAST(split * likely + LEAST(me / 2, likely - 1), keys - 1);
#if !PAGED  // whose table may not be written yet
    PREFETCH_K(k_start + early * k_token_stride + me % 2 * (HEAD_SIZE / 2), 1);
    PREFETCH_V(v_start + early * v_token_stride + me % 2 * (VALUE_SIZE / 2), 1);
#endif
    AWAIT_INPUTS();
    const int begin = FIRST_KEY(first_head, query), whole_end = KEY_END(first_head, query);
    const int each = whole_end - begin == keys ? likely : (MOST(whole_end - begin, 0) + splits - 1) / splits;
    const int end = LEAST(begin + (split + 1) * each, whole_end);

    float4 q[HEADS][OWN(HEAD_QUADS)], sums[HEADS][OWN(VALUE_QUADS)];
    float top[HEADS], total[HEADS];
    EACH_HEAD {
        EACH_QUAD(HEAD_QUADS) {
            const float4 loaded = LOAD_Q(q_start + h * q_head_stride + 4 * QUAD(HEAD_QUADS));
            q[h][j] = TEAM * j + member < HEAD_QUADS ? loaded : 0.0f;
        }
        EACH_QUAD(VALUE_QUADS) sums[h][j] = 0.0f;
        top[h] = -INFINITY, total[h] = 0.0f;
    }
    // Each turn fetches the next one's keys and values, or a compiler may wait for each load in turn to save registers.
    int first = begin + split * each;
#define KEY (first + i * TEAMS + team)
#define FETCH(held, name, quads, ahead) \
    if (first + (ahead) < end) EACH_KEY EACH_QUAD(quads) \
        held[i][j] = HOLD(name)(held##_start + TOKEN_AT(held, first_head, LEAST(KEY + (ahead), end - 1)) + 4 * QUAD(quads))
    HELD k[AT_ONCE][OWN(HEAD_QUADS)], v[AT_ONCE][OWN(VALUE_QUADS)];
    FETCH(k, K, HEAD_QUADS, 0);
    FETCH(v, V, VALUE_QUADS, 0);
    NO_UNROLL for (; first < end; first += AT_ONCE * TEAMS) {
        float products[HEADS][AT_ONCE];
        EACH_HEAD EACH_KEY {
            float product = 0.0f;
            EACH_QUAD(HEAD_QUADS) {
                const float4 key = FLOATS_HELD(k[i][j]);
                product = product + q[h][j].x * key.x + q[h][j].y * key.y + q[h][j].z * key.z + q[h][j].w * key.w;
            }
            products[h][i] = product;
        }
        FETCH(k, K, HEAD_QUADS, AT_ONCE * TEAMS);
#if SHUFFLED > 1
        UNROLL for (int mask = 1; mask < SHUFFLED; mask *= 2) EACH_HEAD EACH_KEY products[h][i] += from_lane_xor(products[h][i], mask);
#endif
#if SHARES > 1
#define SHARE(index) shared->shares[((h * AT_ONCE + i) * TEAMS + team) * SHARES + (index)]
        EACH_HEAD EACH_KEY if (member % SHUFFLED == 0) SHARE(member / SHUFFLED) = products[h][i];
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_HEAD EACH_KEY {
            products[h][i] = SHARE(0);
            UNROLL for (int other = 1; other < SHARES; other++) products[h][i] += SHARE(other);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
        EACH_HEAD {
            float scores[AT_ONCE], new_top = top[h];
            EACH_KEY {
                scores[i] = masked(score(ARGUMENTS, first_head + h, query, LEAST(KEY, end - 1), products[h][i]), KEY < end);
                new_top = fmax(new_top, scores[i]);
            }
            const float base = SAFE_MAXIMUM(new_top), decay = softmax_exp(top[h] - base);
            top[h] = new_top, total[h] *= decay;
            EACH_QUAD(VALUE_QUADS) sums[h][j] *= decay;
            EACH_KEY {
                const float weight = softmax_exp(scores[i] - base);
                total[h] += weight;
                EACH_QUAD(VALUE_QUADS) sums[h][j] += weight * FLOATS_HELD(v[i][j]);
            }
        }
        FETCH(v, V, VALUE_QUADS, AT_ONCE * TEAMS);
    }

    EACH_HEAD {
#if BAND > TEAM
#define EACH_TEAM UNROLL for (int mask = TEAM; mask < BAND; mask *= 2)
        const float own_top = top[h];
        EACH_TEAM top[h] = fmax(top[h], from_lane_xor(top[h], mask));
        const float decay = softmax_exp(own_top - SAFE_MAXIMUM(top[h]));
        total[h] *= decay;
        EACH_TEAM total[h] += from_lane_xor(total[h], mask);
        EACH_QUAD(VALUE_QUADS) {
            sums[h][j] *= decay;
            EACH_TEAM sums[h][j] += QUAD_FROM_LANE_XOR(sums[h][j], mask);
        }
#endif
        __local float4 *mine = shared->partial[me / BAND] + h * PITCH;
        EACH_QUAD(VALUE_QUADS) if (me % BAND < TEAM && TEAM * j + member < VALUE_QUADS) mine[TEAM * j + member] = sums[h][j];
        if (me % BAND == 0) mine[VALUE_QUADS] = (float4)(top[h], total[h], 0.0f, 0.0f);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_RESULT {
        AFRESH(first_head, first); AFRESH(query, first); AFRESH(heads, first); AFRESH(keys, first);
        const int task = first_head / HEADS * queries + query, h = at / VALUE_QUADS, quad = at % VALUE_QUADS;
        JOIN(shared->partial[0], GROUP_SIZE / BAND, *)
        if (splits == 1) {
            FINISH(first_head + h, query, 4 * quad, sum, whole);
        } else {
            PARTS_OF(task)[(split * HEADS + h) * PITCH + quad] = sum;
            if (quad == 0) PARTS_OF(task)[(split * HEADS + h) * PITCH + VALUE_QUADS] = (float4)(highest, whole, 0.0f, 0.0f);
        }
    }
#if JOINS
    if (splits == 1) return;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (me == 0) shared->is_last = count_arrival(COUNTER_POINTER + task, splits);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (shared->is_last) EACH_RESULT {
        const int h = at / VALUE_QUADS, quad = at % VALUE_QUADS;
        JOIN(PARTS_OF(task), splits, load_fresh)
        FINISH(first_head + h, query, 4 * quad, sum, whole);
    }
#endif
}
