// The sums of a portable product. A group takes TILE_ROWS x TILE_COLS, and a work-item ITEM_ROWS x ITEM_COLS of that,
// in quads that lie beside its neighbours'. Small products fill the device by dividing the depth among `splits`
// groups, whose partial sums gemm_join adds.
#define ACROSS (TILE_COLS / ITEM_COLS)
#define DOWN (TILE_ROWS / ITEM_ROWS)
#define TEAM (ACROSS * DOWN)
#define QUADS (ITEM_COLS / 4)  // one or two
#define EACH_ROW UNROLL for (int i = 0; i < ITEM_ROWS; i++)
#define EACH_QUAD UNROLL for (int j = 0; j < QUADS; j++)
#define EACH_LANE UNROLL for (int lane = 0; lane < 4; lane++)
#define ROW_RUN LEAST(ITEM_ROWS, 4)
#define ROW(i) (own_row + (int)((i) / ROW_RUN * (DOWN * ROW_RUN) + (i) % ROW_RUN))
#define COL(j) (own_col + (int)(j) * (ACROSS * 4))
#define START_OF_B(col) COLUMN_OF_B(batch, (col) < cols ? (col) : 0)

#define FIND_TILE() \
    const uint band = GROUP_ID / across, product = band / down, me = LOCAL_ID, my_col = me % ACROSS, my_row = me % TEAM / ACROSS; \
    const int left = (GROUP_ID - band * across) * TILE_COLS, top = (band - product * down) * TILE_ROWS; \
    const int batch = SPLIT ? product % batches : product, first = SPLIT ? product / batches * split_depth : 0; \
    const int end = SPLIT ? LEAST(first + split_depth, depth) : depth; \
    const int own_row = top + my_row * ROW_RUN, own_col = left + my_col * 4
#define DECLARE_SUMS() float4 sums[ITEM_ROWS][QUADS]; EACH_ROW EACH_QUAD sums[i][j] = 0.0f; DECLARE_PARTS()

// Each arithmetic adds words into parts, which are sums of at most PERIOD levels, and END_PERIOD adds those to `sums`.
#if WORD_LEVELS == 4
#define PERIOD 32  // which have one step and one scale
#define DECLARE_PARTS() int4 parts[ITEM_ROWS][QUADS]; float steps[ITEM_ROWS]; uint4 scales[QUADS]
#define START_PERIOD(k) \
    EACH_ROW EACH_QUAD parts[i][j] = 0; \
    EACH_ROW steps[i] = *STEPS_AT((uint)(k) / PERIOD * rows + LEAST(ROW(i), rows - 1)); \
    EACH_QUAD scales[j] = STORED_SCALES(CODES, BLOCK_AT(START_OF_B(COL(j)) + (k) * PANEL))
#define ADD_WORDS(i, j, a, b) parts[i][j] = add_dots(a, as_int4(b), parts[i][j])
#define END_PERIOD(is_last) \
    EACH_ROW EACH_QUAD sums[i][j] += convert_float4(parts[i][j]) * steps[i] * (FLOATS_OF(HALF_SCALES, scales[j]) * BYTE_UNIT)

#elif WORD_LEVELS == 2 && PAIRS_LEVELS
#define PERIOD (2 * HALF_TERMS)
#define DECLARE_PARTS() Pair parts[ITEM_ROWS][QUADS][4]; EACH_ROW EACH_QUAD EACH_LANE parts[i][j][lane] = as_pair(0)
#define START_PERIOD(k)
#define ADD_WORDS(i, j, a, b) EACH_LANE parts[i][j][lane] = add_product(parts[i][j][lane], as_pair(a), as_pair(LANE_OF(b, lane)))
#define END_PERIOD(is_last) EACH_ROW EACH_QUAD { \
        sums[i][j] += (float4)(total_of_pair(parts[i][j][0]), total_of_pair(parts[i][j][1]), \
                               total_of_pair(parts[i][j][2]), total_of_pair(parts[i][j][3])); \
        EACH_LANE parts[i][j][lane] = as_pair(0); \
    }

#elif WORD_LEVELS == 2
#define PERIOD HALF_TERMS
#define DECLARE_PARTS() Pair parts[ITEM_ROWS][QUADS][2]; EACH_ROW EACH_QUAD parts[i][j][0] = parts[i][j][1] = as_pair(0)
#define START_PERIOD(k)
#define ADD_WORDS(i, j, a, b) \
    EACH_LANE parts[i][j][lane % 2] = add_product(parts[i][j][lane % 2], lane < 2 ? as_pair(a).xx : as_pair(a).yy, as_pair(LANE_OF(b, lane)))
#define END_PERIOD(is_last) \
    EACH_ROW EACH_QUAD sums[i][j] += floats_of_pairs(parts[i][j][0], parts[i][j][1]), parts[i][j][0] = parts[i][j][1] = as_pair(0)

#else
#define PERIOD 1024
#define START_PERIOD(k)
#define ADD_WORDS(i, j, a, b) sums[i][j] += as_float(a) * as_float4(b)
#if LONG_SUMS  // Each addition to a long sum may round the same way. Few need this, so it waits in memory.
#define DECLARE_PARTS() volatile float4 earlier[ITEM_ROWS][QUADS]; EACH_ROW EACH_QUAD earlier[i][j] = 0.0f
#define END_PERIOD(is_last) EACH_ROW EACH_QUAD { \
        const float4 whole = earlier[i][j] + sums[i][j]; \
        earlier[i][j] = whole, sums[i][j] = (is_last) ? whole : 0.0f; \
    }
#else
#define DECLARE_PARTS()
#define END_PERIOD(is_last)
#endif
#endif

#define IN_TILE(i, j) (ROW(i) < rows && COL(j) < cols)
#if SPLIT
#define FINISH_QUAD(i, j, quad) STORE_PARTIAL((product * rows + ROW(i)) * ((cols + 3) & ~3) + COL(j), quad)
#define FINISH_SUMS() EACH_QUAD EACH_ROW if (IN_TILE(i, j)) FINISH_QUAD(i, j, sums[i][j])
#else
#define FINISH_QUAD(i, j, quad) EPILOGUE(batch, ROW(i), COL(j), quad)
#if FEW_REGISTERS  // a row at a time, though its loads then wait for each other
#define FINISH_COLUMNS(j) if ((j) < QUADS && COL(j) < cols) { REPEAT(ITEM_ROWS, i, if (ROW(i) < rows) { \
        const RESULT result = ELEMENT(batch, ROW(i), COL(j), sums[i][(j) % QUADS]); \
        store(IN_OUTPUT(batch, ROW(i), COL(j)), result); \
        has_overflowed |= OVERFLOWS(batch * batch_cols + COL(j), result); \
    }) }
#else
#define FINISH_COLUMNS(j) if ((j) < QUADS && COL(j) < cols) { \
        RESULT results[ITEM_ROWS]; \
        REPEAT(ITEM_ROWS, i, results[i] = ELEMENT(batch, ROW(i), COL(j), sums[i][(j) % QUADS])) \
        EACH_ROW if (ROW(i) < rows) store(IN_OUTPUT(batch, ROW(i), COL(j)), results[i]); \
        EACH_ROW has_overflowed |= OVERFLOWS(batch * batch_cols + COL(j), results[i]); \
    }
#endif
#define FINISH_SUMS() int has_overflowed = 0; FINISH_COLUMNS(0) FINISH_COLUMNS(1) REPORT_OVERFLOW(has_overflowed)
#endif

#if WORD_LEVELS == 2
INLINE float4 sums_in_floats(PARAMETERS, int batch, int row, int b_at, int first, int end) {
    const RowOfA a_row = row_of_a(ARGUMENTS, batch, row);
    Depth position = depth_at(ARGUMENTS, first);
    float4 sums = 0.0f;
    NO_UNROLL for (int k = first; k < end; k += 4, position = advance(ARGUMENTS, position, (Depth)(0, 4))) {
        const float4 a = FETCH_A(a_row, position);
        NO_UNROLL for (int level = 0; level < 4; level++) sums += LANE_OF(a, level) * LOAD_B(b_at + (k + level) * PANEL);
    }
    return sums;
}
// A part may have overflowed where the whole sum would not.
#define FINISH_TILE() \
    float4 all_sums = 0.0f; \
    EACH_ROW EACH_QUAD all_sums += sums[i][j]; \
    if (((all_sums.x + all_sums.y) + (all_sums.z + all_sums.w)) * 0.0f == 0.0f) { \
        FINISH_SUMS(); \
    } else NO_UNROLL for (uint at = 0; at < ITEM_ROWS * QUADS && ROW(at / QUADS) < rows; at++) if (COL(at % QUADS) < cols) { \
        const float4 mended = sums_in_floats(ARGUMENTS, batch, ROW(at / QUADS), START_OF_B(COL(at % QUADS)), first, end); \
        FINISH_QUAD(at / QUADS, at % QUADS, mended); \
    }
#else
#define FINISH_TILE FINISH_SUMS
#endif
