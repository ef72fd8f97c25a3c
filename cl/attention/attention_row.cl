// Attention for CPUs when there are very few queries, as in decoding. A work-item takes one query's HEADS
// heads, a block of keys at a time, and SHARING heads together that share those keys. `splits`
// work-items share a query's keys, and the one that ends last joins their results in a fixed order.
#define BLOCK 32  // keys between updates of the maximum
#define HEAD_VECTORS (HEAD_SIZE / 16)
#define VALUE_VECTORS (VALUE_SIZE / 16)
#define EACH_HEAD NO_UNROLL for (int h = 0; h < HEADS; h++)
#define PARTS ((HEAD_VECTORS + SHARING - 1) / SHARING)
#define EACH_SHARER UNROLL for (int r = 0; r < SHARING; r++)
#define EACH_VALUE UNROLL for (int at = 0; at < VALUE_VECTORS; at++)
#define SHARE (HEADS * (VALUE_SIZE + 16))  // floats that a split leaves: each head's sums, top and total

#define EVEN_LANES(v) v.s0, v.s2, v.s4, v.s6, v.s8, v.sa, v.sc, v.se
#define ODD_LANES(v) v.s1, v.s3, v.s5, v.s7, v.s9, v.sb, v.sd, v.sf

// Halves both vectors by adding neighbours. A tree of these sums each of 16 vectors into a lane.
INLINE float16 folded(float16 a, float16 b) {
    return (float16)(EVEN_LANES(a), EVEN_LANES(b)) + (float16)(ODD_LANES(a), ODD_LANES(b));
}
INLINE float most_of_lanes(float16 all) {
    const float4 low = MOST(QUARTER(all, 0, 1, 2, 3), QUARTER(all, 4, 5, 6, 7));
    const float4 high = MOST(QUARTER(all, 8, 9, a, b), QUARTER(all, c, d, e, f));
    const float4 four = MOST(low, high);
    return MOST(MOST(four.x, four.z), MOST(four.y, four.w));
}
INLINE float exp_of(float x) { return vector_exp((float16)x).s0; }

KERNEL(attention_row) {
    UNPACK_ARGUMENTS();
    const int task = GLOBAL_ID / splits, split = GLOBAL_ID % splits;
    const int first_head = task / queries * HEADS, query = task % queries;
    const int begin = FIRST_KEY(first_head, query), whole_end = KEY_END(first_head, query);
    const int each = ((MOST(whole_end - begin, 0) + splits - 1) / splits + 15) & ~15;
    const int end = LEAST(begin + (split + 1) * each, whole_end);
    float16 q[HEADS][HEAD_VECTORS], sums[HEADS][VALUE_VECTORS], totals[HEADS];
    float top[HEADS], total[HEADS];
    EACH_HEAD {
        UNROLL for (int at = 0; at < HEAD_VECTORS; at++) q[h][at] = LOAD_Q(ROW_OF(q, first_head + h, query) + at * 16);
        EACH_VALUE sums[h][at] = 0.0f;
        top[h] = -INFINITY, totals[h] = 0.0f;
    }

    NO_UNROLL for (int first = begin + split * each; first < end; first += BLOCK) {
        const int count = LEAST(BLOCK, end - first);
#if PAGED
        long places[2 * BLOCK];  // of this block's keys and the next one's
        NO_UNROLL for (int key = 0; key < 2 * BLOCK; key++) places[key] = k_place(first_head, LEAST(first + key, end - 1));
#define PLACE(key) places[key]
#else
#define PLACE(key) (long)(first + (key))
#endif
        NO_UNROLL for (int band = 0; band < HEADS; band += SHARING) {
            const long k_start = START_OF(k, first_head + band), v_start = START_OF(v, first_head + band);
            float16 weights[SHARING][BLOCK / 16];
            float decays[SHARING];
            NO_UNROLL for (int r = 0; r < SHARING; r++) {
                const int h = band + r;
                float16 highest = top[h];
                NO_UNROLL for (int key = 0; key < count; key += 16) {
                    float16 products[16];
#if SHORT_VECTORS  // Registers hold few products, so each is at once cut to a quarter, which spares two folds.
                    NO_UNROLL for (int i = 0; i < 16; i++) {
#else
                    UNROLL for (int i = 0; i < 16; i++) {
#endif
                        const int own = LEAST(key + i, count - 1);
                        const long k_at = k_start + PLACE(own) * k_token_stride;
                        // The heads that share a row take turns to fetch its successor in the next block.
                        PREFETCH_K(k_start + PLACE(own + BLOCK) * k_token_stride + LEAST(r * PARTS, HEAD_VECTORS - PARTS) * 16, PARTS);
                        float16 product = q[h][0] * LOAD_K(k_at);
                        UNROLL for (int at = 1; at < HEAD_VECTORS; at++) product += q[h][at] * LOAD_K(k_at + at * 16);
#if SHORT_VECTORS
                        TO_ARRAY(4, (float *)products + 4 * i, (product.lo.lo + product.lo.hi) + (product.hi.lo + product.hi.hi));
#else
                        products[i] = product;
#endif
                    }
                    UNROLL for (int width = SHORT_VECTORS ? 2 : 8; width > 0; width /= 2)
                        UNROLL for (int i = 0; i < 8; i++)
                            if (i < width) products[i] = folded(products[2 * i], products[2 * i + 1]);
                    const float16 scores = score(ARGUMENTS, first_head + h, query, first + key, products[0]);
                    weights[r][key / 16] = LANE_NUMBERS16 < count - key ? scores : -INFINITY;
                    highest = MOST(highest, weights[r][key / 16]);
                }
                const float new_top = most_of_lanes(highest), base = SAFE_MAXIMUM(new_top);
                decays[r] = new_top == top[h] ? 1.0f : exp_of(top[h] - base);
                top[h] = new_top, totals[h] *= decays[r];
                NO_UNROLL for (int key = 0; key < count; key += 16) {
                    const float16 gap = weights[r][key / 16] - base;
                    // Subnormal weights count for nothing, and are very slow on some processors.
                    const int16 negligible = gap < -87.0f;
                    totals[h] += weights[r][key / 16] = negligible ? 0.0f : vector_exp(negligible ? 0.0f : gap);
                }
            }
            float16 parts[SHARING][VALUE_VECTORS];
            EACH_SHARER EACH_VALUE parts[r][at] = 0.0f;
            NO_UNROLL for (int key = 0; key < count; key++) {
                PREFETCH_V(v_start + PLACE(key + BLOCK) * v_token_stride, VALUE_VECTORS);
                EACH_VALUE {
                    const float16 v = LOAD_V(v_start + PLACE(key) * v_token_stride + at * 16);
                    EACH_SHARER parts[r][at] += ((float *)weights[r])[key] * v;
                }
            }
            EACH_SHARER EACH_VALUE sums[band + r][at] = sums[band + r][at] * decays[r] + parts[r][at];
        }
    }
    EACH_HEAD total[h] = sum_of_lanes(totals[h]);

    if (splits > 1) {
        volatile __global float *shares = PARTIAL_POINTER + task * splits * SHARE;
        EACH_HEAD {
            volatile __global float *mine = shares + split * SHARE + h * (VALUE_SIZE + 16);
            EACH_VALUE ((volatile __global float16 *)mine)[at] = sums[h][at];
            mine[VALUE_SIZE] = top[h], mine[VALUE_SIZE + 1] = total[h];
        }
        GLOBAL_FENCE();
        if (atomic_inc(COUNTER_POINTER + task) != splits - 1) return;
        GLOBAL_FENCE();
        COUNTER_POINTER[task] = 0;
        EACH_HEAD {
            float base = -INFINITY;
            for (int other = 0; other < splits; other++) base = MOST(base, shares[other * SHARE + h * (VALUE_SIZE + 16) + VALUE_SIZE]);
            total[h] = 0.0f;
            EACH_VALUE sums[h][at] = 0.0f;
            NO_UNROLL for (int other = 0; other < splits; other++) {
                volatile __global float *theirs = shares + other * SHARE + h * (VALUE_SIZE + 16);
                const float decay = exp_of(theirs[VALUE_SIZE] - SAFE_MAXIMUM(base));
                total[h] += theirs[VALUE_SIZE + 1] * decay;
                EACH_VALUE sums[h][at] += ((volatile __global float16 *)theirs)[at] * decay;
            }
        }
    }
    EACH_HEAD NO_UNROLL for (int at = 0; at < VALUE_VECTORS; at++) FINISH(first_head + h, query, at * 16, sums[h][at], total[h]);
}
