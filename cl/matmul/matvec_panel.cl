// The product of a few rows for CPUs. A work-item takes up to MOST_ROWS of them and `span` tiles. It reads each tile's
// weights in order and decodes them in registers, once for every TILE_ROWS rows.
#define VECTORS (TILE_COLS / 16)
#define EACH_VECTOR UNROLL for (int j = 0; j < VECTORS; j++)
#define EACH_ROW UNROLL for (int i = 0; i < TILE_ROWS; i++) if (i < height)
#define STEPS ((DEPTH + STEP - 1) / STEP)
// Our prefetch, in bytes, since the processor's stops at the end of each page. A column has `bytes`, of which some are `done`.
// At a panel's end it skips the tile's other panels, which are read alongside.
#define ONWARD(done, bytes) (AHEAD + ((done) * panel + AHEAD >= (bytes) * panel ? MOST(TILE_COLS - panel, 0) * (bytes) : 0))
#define START(j, levels) (panels[j] * (levels) * panel + within[j])
#define BLOCK(j) (START(j, PACKED_DEPTH / SCALE_BLOCK) + step / (SCALE_BLOCK / STEP) * panel)

#if !ROUNDS
#define ROW_PITCH (ROW_VECTORS * 16 + 32)
INLINE void fill_row(PARAMETERS, int row, const float *statistics, float *to) {
    NO_UNROLL for (int col = 0; col < ROW_PITCH; col += 16) TO_ARRAY(16, to + col, row_at(ARGUMENTS, row, col, statistics));
}
#endif

INLINE void sum_tile(PARAMETERS, int tile, const float *held, const int height, float16 (*results)[VECTORS]) {
    const int left = (tile - OF_PART(first_tile)) * TILE_COLS;
    const long panel = OF_PART(panel);
    float16 sums[TILE_ROWS][VECTORS];
    int panels[VECTORS], within[VECTORS];
    EACH_VECTOR {
        const int col = left + 16 * j < OF_PART(cols) ? left + 16 * j : left;
        panels[j] = col / (int)panel, within[j] = col % (int)panel;
        EACH_ROW sums[i][j] = 0.0f;
    }
#if PACKED
    const Packed b = {OF_PART(B), OF_PART(scales_at), OF_PART(zeros_at)};
    __global const uint *words[VECTORS];
    EACH_VECTOR words[j] = b.words + START(j, PACKED_DEPTH / PER_WORD);
    NO_UNROLL for (int step = 0; step < STEPS; step++) {
        const long ahead = ONWARD(step * (STEP * BITS / 8), PACKED_DEPTH * BITS / 8) / 4;
        float16 zeros[VECTORS];
        EACH_VECTOR zeros[j] = zeros_of(b, BLOCK(j));
#if ROUNDS
#define OF_STEP(at) held[i * ROW_PITCH + step * 10 + (at)]
#define EXCESS(j) (as_int(OF_STEP(BYTE_TOTAL)) * (WHOLE_ZERO < 0 ? convert_int16(zeros[j]) : (int16)1))
#define PART(j) (convert_float16(DOT_vnni ? parts[i][j] : WIDENED(parts[i][j]) + EXCESS(j)) * OF_STEP(BYTE_STEP))
        int16 parts[TILE_ROWS][VECTORS];
        EACH_ROW EACH_VECTOR parts[i][j] = DOT_vnni ? EXCESS(j) : (int16)0;
#else
#define PART(j) parts[i][j]
        float16 parts[TILE_ROWS][VECTORS];
        EACH_ROW EACH_VECTOR parts[i][j] = 0.0f;
#endif
        NO_UNROLL for (int word = step * (STEP / PER_WORD); word < (step + 1) * (STEP / PER_WORD); word++) {
            uint16 codes[VECTORS];
            EACH_VECTOR {
                PREFETCH(words[j] + word * panel + ahead);
                codes[j] = WORDS_AT(words[j] + word * panel);
            }
#if ROUNDS
            UNROLL for (int plane = 0; plane < 8 / BITS; plane++)
                EACH_VECTOR {
                    const uint16 bytes = BITS == 8 ? codes[j] : codes[j] >> 4 * plane & 0x0f0f0f0fu;
                    EACH_ROW ADD_BYTES(parts[i][j], bytes, as_int(held[i * ROW_PITCH + step * 2 + word * (8 / BITS) + plane]));
                }
#else
            UNROLL for (int index = 0; index < PER_WORD; index++)
                EACH_VECTOR {
                    const float16 weights = CENTRED(codes[j], index, zeros[j], SMALL_UNIT);
                    EACH_ROW parts[i][j] += held[i * ROW_PITCH + word * PER_WORD + index] * weights;
                }
#endif
        }
        EACH_VECTOR {
            const uint block = BLOCK(j);
            PREFETCH(b.words + b.scales_at + (block >> HALF_SCALES) + (TILE_COLS * (PACKED_DEPTH / SCALE_BLOCK) >> HALF_SCALES));
            const float16 scales = scales_of(b, block);
            EACH_ROW sums[i][j] += PART(j) * scales;
        }
    }
    EACH_ROW EACH_VECTOR results[i][j] = sums[i][j] * (ROUNDS ? 1.0f : 1.0f / SMALL_UNIT);
#else
    __global const B_TYPE *weights[VECTORS];
    EACH_VECTOR weights[j] = OF_PART(B) + START(j, PACKED_DEPTH);
    NO_UNROLL for (long block = 0; block < PACKED_DEPTH; block += 256) {  // which bounds the rounding error
        float16 parts[TILE_ROWS][VECTORS];
        EACH_ROW EACH_VECTOR parts[i][j] = 0.0f;
        NO_UNROLL for (long level = block; level < LEAST(block + 256, PACKED_DEPTH); level++)
            EACH_VECTOR {
                PREFETCH(weights[j] + level * panel + ONWARD(level * WEIGHT_BYTES, PACKED_DEPTH * WEIGHT_BYTES) / WEIGHT_BYTES);
                const float16 loaded = LOAD_B(weights[j] + level * panel);
                EACH_ROW parts[i][j] += held[i * ROW_PITCH + level] * loaded;
            }
        EACH_ROW EACH_VECTOR sums[i][j] += parts[i][j];
    }
    EACH_ROW EACH_VECTOR results[i][j] = sums[i][j];
#endif
}

KERNEL(matvec_panel) {
    UNPACK_ARGUMENTS();
    const int across = (tiles + span - 1) / span, first = GLOBAL_ID % across * span, top = GLOBAL_ID / across * block_rows;
    const int my_rows = MOST_ROWS > 1 ? LEAST(block_rows, rows - top) : 1;
    float held[MOST_ROWS][ROW_PITCH];
    NO_UNROLL for (int row = 0; row < MOST(my_rows, LEAST(TILE_ROWS, 2)); row++) {
        float statistics[STAGES + 1];
        const int own = MOST_ROWS > 1 ? top + LEAST(row, my_rows - 1) : 0;
#if STAGES
        UNROLL for (int stage = 0; stage < STAGES; stage++) statistics[stage] = share_of_stage(ARGUMENTS, own, stage, 0, 1, statistics);
#endif
        fill_row(ARGUMENTS, own, statistics, held[row]);
    }
    NO_UNROLL for (int tile = first; tile < LEAST(first + span, tiles); tile++) {
        const int left = (tile - OF_PART(first_tile)) * TILE_COLS;
        NO_UNROLL for (int row = 0, passes = (my_rows + TILE_ROWS - 1) / TILE_ROWS; passes > 0; passes--) {
            const int height = (my_rows - row + passes - 1) / passes;
            float16 results[TILE_ROWS][VECTORS];
            if (TILE_ROWS <= 2 || height == TILE_ROWS) sum_tile(ARGUMENTS, tile, held[row], TILE_ROWS, results);
            else if (TILE_ROWS > 4 && height == 4) sum_tile(ARGUMENTS, tile, held[row], 4, results);
            else if (TILE_ROWS > 3 && height == 3) sum_tile(ARGUMENTS, tile, held[row], 3, results);
            else sum_tile(ARGUMENTS, tile, held[row], 2, results);
            NO_UNROLL for (int i = 0; i < height; i++, row++)
                NO_UNROLL for (int j = 0; j < VECTORS; j++)
                    finish_columns(ARGUMENTS, MOST_ROWS > 1 ? top + row : 0, tile, left + 16 * j, results[i][j]);
        }
    }
}
