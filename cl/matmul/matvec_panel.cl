// The product of one row for CPUs. A work-item takes `span` tiles, and reads each one's weights in order.
#define VECTORS (TILE_COLS / 16)
#define EACH_VECTOR UNROLL for (int j = 0; j < VECTORS; j++)
#define STEPS ((DEPTH + STEP - 1) / STEP)
#define AHEAD 2048  // bytes. The processor's own prefetcher stops at the end of each page.

KERNEL(matvec_panel) {
    UNPACK_ARGUMENTS();
    float statistics[STAGES + 1], row[ROW_VECTORS * 16 + 32];
#if STAGES
    UNROLL for (int stage = 0; stage < STAGES; stage++) statistics[stage] = share_of_stage(ARGUMENTS, stage, 0, 1, statistics);
#endif
    NO_UNROLL for (int col = 0; col < ROW_VECTORS * 16 + 32; col += 16) TO_ARRAY(16, row + col, row_at(ARGUMENTS, col, statistics));

    const int first = GLOBAL_ID * span;
    NO_UNROLL for (int tile = first; tile < LEAST(first + span, tiles); tile++) {
        const int left = (tile - OF_PART(first_tile)) * TILE_COLS;
        const long panel = OF_PART(panel);
        float16 sums[VECTORS];
        int panels[VECTORS], within[VECTORS];
        EACH_VECTOR {
            const int col = left + 16 * j < OF_PART(cols) ? left + 16 * j : left;
            sums[j] = 0.0f, panels[j] = col / (int)panel, within[j] = col % (int)panel;
        }
#define START(j, rows) (panels[j] * (rows) * panel + within[j])
#if PACKED
        const Packed b = {OF_PART(B), OF_PART(scales_at), OF_PART(zeros_at)};
        __global const uint *words[VECTORS];
        EACH_VECTOR words[j] = b.words + START(j, PACKED_DEPTH / PER_WORD);
        NO_UNROLL for (int step = 0; step < STEPS; step++) {
#define BLOCK(j) (START(j, PACKED_DEPTH / SCALE_BLOCK) + step / (SCALE_BLOCK / STEP) * panel)
            float16 parts[VECTORS], zeros[VECTORS];
            EACH_VECTOR parts[j] = 0.0f, zeros[j] = zeros_of(b, BLOCK(j));
            NO_UNROLL for (int word = step * (STEP / PER_WORD); word < (step + 1) * (STEP / PER_WORD); word++) {
                uint16 codes[VECTORS];
                EACH_VECTOR {
                    PREFETCH(words[j] + word * panel + AHEAD / 4);
                    codes[j] = WORDS_AT(words[j] + word * panel);
                }
                UNROLL for (int index = 0; index < PER_WORD; index++)
                    EACH_VECTOR parts[j] += row[word * PER_WORD + index] * CENTRED(codes[j], index, zeros[j], SMALL_UNIT);
            }
            EACH_VECTOR {
                const uint block = BLOCK(j);
                PREFETCH(b.words + b.scales_at + (block >> HALF_SCALES) + AHEAD / 8);
                sums[j] += parts[j] * scales_of(b, block);
            }
        }
        EACH_VECTOR sums[j] *= 1.0f / SMALL_UNIT;
#else
        __global const B_TYPE *weights[VECTORS];
        EACH_VECTOR weights[j] = OF_PART(B) + START(j, PACKED_DEPTH);
        NO_UNROLL for (long block = 0; block < PACKED_DEPTH; block += 256) {  // which bounds the rounding error
            float16 parts[VECTORS];
            EACH_VECTOR parts[j] = 0.0f;
            NO_UNROLL for (long level = block; level < LEAST(block + 256, PACKED_DEPTH); level++)
                EACH_VECTOR {
                    PREFETCH(weights[j] + level * panel + AHEAD / WEIGHT_BYTES);
                    parts[j] += row[level] * LOAD_B(weights[j] + level * panel);
                }
            EACH_VECTOR sums[j] += parts[j];
        }
#endif
        float16 results[VECTORS];
        EACH_VECTOR results[j] = sums[j];
        NO_UNROLL for (int j = 0; j < VECTORS; j++) finish_columns(ARGUMENTS, tile, left + 16 * j, results[j]);
    }
}
