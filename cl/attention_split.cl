// Attention for GPUs when there are very few queries, as in decoding. A group takes one query of HEADS heads
// that share their keys, and GROUP_SIZE keys at a time. With SPLIT, `splits` groups share the keys, and the
// one that ends last joins their results in a fixed order.
#define HEAD_QUADS (HEAD_SIZE / 4)
#define VALUE_QUADS (VALUE_SIZE / 4)
#define SLICES (GROUP_SIZE / VALUE_QUADS)  // work-items that have the same quad of the values
#define AT_ONCE 8                          // loads that travel together
#define EACH_HEAD UNROLL for (int h = 0; h < HEADS; h++)
#define SHARE (HEADS * (VALUE_QUADS + 1))  // quads that a split leaves: each head's sums, then top and total

typedef struct { float4 q[HEADS][HEAD_QUADS], shares[HEADS][GROUP_SIZE]; float weights[HEADS][GROUP_SIZE], tops[HEADS][16]; int is_last; } Shared;

KERNEL(GROUP_SIZE) void attention_split(PARAMETERS) {
    LOCAL_MEMORY(shared);
    __local float4 (*q)[HEAD_QUADS] = shared->q, (*shares)[GROUP_SIZE] = shared->shares;
    __local float (*weights)[GROUP_SIZE] = shared->weights, (*tops)[16] = shared->tops;
    const int me = get_local_id(0), task = get_group_id(0) / (uint)splits, split = get_group_id(0) - task * splits;
    const int first_head = task / queries * HEADS, query = task % queries;
    const int k_start = ROW_OF(k, first_head, 0), v_start = ROW_OF(v, first_head, 0);
    // Unless there is a window, these are the group's first keys.
    const int likely = (keys + splits - 1) / splits, own_key = LEAST(split * likely + LEAST(me, likely - 1), keys - 1);
    PREFETCH_K(k_start + own_key * k_token_stride);
    PREFETCH_V(v_start + own_key * v_token_stride);
    AWAIT_INPUTS();
    const int begin = FIRST_KEY(first_head, query), whole_end = KEY_END(first_head, query);
    const int each = (MOST(whole_end - begin, 0) + splits - 1) / splits, end = LEAST(begin + (split + 1) * each, whole_end);
    const int slice = me / VALUE_QUADS, quad = me % VALUE_QUADS;
    for (int at = me; at < HEADS * HEAD_QUADS; at += GROUP_SIZE)
        q[at / HEAD_QUADS][at % HEAD_QUADS] = LOAD_Q(ROW_OF(q, first_head + at / HEAD_QUADS, query) + at % HEAD_QUADS * 4);
    float4 sums[HEADS];
    float top[HEADS], total[HEADS];
    EACH_HEAD sums[h] = 0.0f, top[h] = -INFINITY, total[h] = 0.0f;
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int first = begin + split * each; first < end; first += GROUP_SIZE) {
        const int count = LEAST(GROUP_SIZE, end - first);
        // Four neighbours share a key, so that together they read whole sectors.
        UNROLL for (int pass = 0; pass < 4; pass++) {
            const int key = pass * (GROUP_SIZE / 4) + me / 4, k_at = k_start + (first + LEAST(key, count - 1)) * k_token_stride;
            float products[HEADS];
            EACH_HEAD products[h] = 0.0f;
            UNROLL for (int turn = 0; turn < (HEAD_QUADS + 3) / 4; turn++) {
                const int at = 4 * turn + me % 4;
                if (HEAD_QUADS % 4 && at >= HEAD_QUADS) continue;
                const float4 k = LOAD_K(k_at + 4 * at);
                EACH_HEAD products[h] = products[h] + q[h][at].x * k.x + q[h][at].y * k.y + q[h][at].z * k.z + q[h][at].w * k.w;
            }
            EACH_HEAD ((__local float *)shares[h])[pass * GROUP_SIZE + me] = products[h];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        float scores[HEADS];
        EACH_HEAD {
            const float4 parts = shares[h][me];
            const float scored = score(ARGUMENTS, first_head + h, query, first + LEAST(me, count - 1), (parts.x + parts.y) + (parts.z + parts.w));
            weights[h][me] = scores[h] = me < count ? scored : -INFINITY;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int at = me; at < HEADS * 16; at += GROUP_SIZE) {
            float highest = -INFINITY;
            UNROLL for (int key = 0; key < GROUP_SIZE; key += 16) highest = MOST(highest, weights[at / 16][key + at % 16]);
            tops[at / 16][at % 16] = highest;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_HEAD {
            float new_top = top[h];
            UNROLL for (int other = 0; other < 16; other++) new_top = MOST(new_top, tops[h][other]);
            const float base = SAFE_MAXIMUM(new_top), decay = exp(top[h] - base);
            weights[h][me] = exp(scores[h] - base);
            top[h] = new_top, total[h] *= decay, sums[h] *= decay;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int base = 0; base < count; base += AT_ONCE * SLICES) {
            float4 v[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                v[i] = LOAD_V(v_start + (first + LEAST(base + i * SLICES + slice, count - 1)) * v_token_stride + 4 * quad);
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                EACH_HEAD {
                    const int key = base + i * SLICES + slice;
                    const float weight = key < count ? weights[h][LEAST(key, GROUP_SIZE - 1)] : 0.0f;
                    sums[h] += weight * v[i], total[h] += weight;
                }
        }
    }

    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_HEAD {
        shares[h][me] = sums[h];
        if (quad == 0) weights[h][slice] = total[h];
        if (me == 0) tops[h][0] = top[h];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#if SPLIT
    volatile __global float4 *partial = (volatile __global float4 *)PARTIAL_POINTER + task * splits * SHARE;
#endif
    for (int at = me; at < HEADS * VALUE_QUADS; at += GROUP_SIZE) {
        const int h = at / VALUE_QUADS, own = at % VALUE_QUADS;
        float4 sum = 0.0f;
        float whole = 0.0f;
        UNROLL for (int other = 0; other < SLICES; other++) sum += shares[h][other * VALUE_QUADS + own], whole += weights[h][other];
#if SPLIT
        if (splits > 1) {
            partial[split * SHARE + h * (VALUE_QUADS + 1) + own] = sum;
            if (own == 0) partial[split * SHARE + h * (VALUE_QUADS + 1) + VALUE_QUADS] = (float4)(tops[h][0], whole, 0.0f, 0.0f);
            continue;
        }
#endif
        EPILOGUE(first_head + h, query, 4 * own, NORMALIZED(sum, whole));
    }
#if SPLIT
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (me == 0) {
        shared->is_last = false;
        if (splits > 1) {
            GLOBAL_FENCE();
            shared->is_last = atomic_inc(COUNTER_POINTER + task) == splits - 1;
            GLOBAL_FENCE();
        }
        if (shared->is_last) COUNTER_POINTER[task] = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    for (int at = shared->is_last ? me : HEADS * VALUE_QUADS; at < HEADS * VALUE_QUADS; at += GROUP_SIZE) {
        const int h = at / VALUE_QUADS, own = at % VALUE_QUADS;
        float4 sum = 0.0f;
        float whole = 0.0f, highest = -INFINITY;
        for (int base = 0; base < splits; base += AT_ONCE) {
            float4 theirs[AT_ONCE], scales[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const int from = LEAST(base + i, splits - 1) * SHARE + h * (VALUE_QUADS + 1);
                theirs[i] = partial[from + own], scales[i] = partial[from + VALUE_QUADS];
            }
            float new_top = highest;
            UNROLL for (int i = 0; i < AT_ONCE; i++) new_top = MOST(new_top, scales[i].x);
            const float shift = SAFE_MAXIMUM(new_top), decay = exp(highest - shift);
            highest = new_top, sum *= decay, whole *= decay;
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const float weight = base + i < splits ? exp(scales[i].x - shift) : 0.0f;
                sum += weight * theirs[i], whole += weight * scales[i].y;
            }
        }
        EPILOGUE(first_head + h, query, 4 * own, NORMALIZED(sum, whole));
    }
#endif
}
