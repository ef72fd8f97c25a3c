// One token's experts on a CPU. A work-item takes `span` panels of the output, and reads their weights in order.
#define RUNS ((DEPTH + RUN - 1) / RUN)  // of levels that share a scale, and whose sum cannot overflow
#define AHEAD 2048  // bytes. The processor's own prefetcher stops at the end of each page.

KERNEL(experts_row) {
    UNPACK_ARGUMENTS();
    float row[SUMMED][RUNS * RUN];
    int held = -1;
    NO_UNROLL for (int task = GLOBAL_ID * span; task < LEAST((int)(GLOBAL_ID + 1) * span, tasks); task++) {
        const int first_route = task / TILES, left = task % TILES * PANEL;
        float16 results[VECTORS];
        EACH_VECTOR results[j] = 0.0f;
        NO_UNROLL for (int slot = 0; slot < SUMMED; slot++) {
            const int route = first_route + slot, expert = EXPERT_OF(route);
            if (held != ROW_OF_A(first_route))
                for (int level = 0; level < RUNS * RUN; level += 4) TO_ARRAY(4, row[slot] + level, QUAD_OF_A(ROW_OF_A(route), level));
            float16 sums[VECTORS];
            EACH_VECTOR sums[j] = 0.0f;
            NO_UNROLL for (long run = 0; run < RUNS; run++) {
                float16 parts[VECTORS];
                EACH_VECTOR parts[j] = 0.0f;
#if PACKED
                __global const uint *words = WORDS_OF(expert, left, 0);
                const uint block = BLOCK_OF(expert, left, run * (RUN / STEP));
                float16 zeros[VECTORS];
                EACH_VECTOR zeros[j] = zeros_of(PACKED_B, block + 16 * j);
                NO_UNROLL for (long step = run * (RUN / STEP); step < (run + 1) * (RUN / STEP); step++) {
                    uint16 codes[VECTORS];
                    EACH_VECTOR {
                        PREFETCH(words + step * PANEL + 16 * j + AHEAD / 4);
                        codes[j] = WORDS_AT(words + step * PANEL + 16 * j);
                    }
                    UNROLL for (int level = 0; level < STEP; level++)
                        EACH_VECTOR parts[j] += row[slot][step * STEP + level] * CENTRED(codes[j], level, zeros[j], UNIT);
                }
                EACH_VECTOR {
                    PREFETCH(B_POINTER + scales_at + ((block + 16 * j) >> HALF_SCALES) + AHEAD / 8);
                    sums[j] += parts[j] * scales_of(PACKED_B, block + 16 * j);
                }
#else
                NO_UNROLL for (long level = run * RUN; level < LEAST((run + 1) * RUN, DEPTH); level++)
                    EACH_VECTOR {
                        const long at = COLUMN(expert, left, PACKED_DEPTH) + level * PANEL + 16 * j;
                        PREFETCH(B_POINTER + at + AHEAD / WEIGHT_BYTES);
                        parts[j] += row[slot][level] * LOAD_B(at);
                    }
                EACH_VECTOR sums[j] += parts[j];
#endif
            }
            EACH_VECTOR results[j] += (sums[j] * (1.0f / UNIT) + BIAS(expert, left + 16 * j)) * (IS_SUMMED ? SHARE_OF(route) : 1.0f);
        }
        held = ROW_OF_A(first_route);
        finish_panel(ARGUMENTS, first_route, left, results);
    }
}
