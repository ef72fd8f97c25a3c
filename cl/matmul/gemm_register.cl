// The product with no local memory and no barriers, for Mali, Adreno and very small devices. Neighbouring work-items
// read neighbouring columns of B and the same rows of A, which the cache serves once.
#define STRETCH MOST(PIECE, RUN)
#define NOWHERE INT_MIN
#define PIECE_WORDS (PIECE / WORD_LEVELS)

#if GATHER
INLINE RowOfA next_row_of_a(PARAMETERS, RowOfA row) {
    const int ends_line = row.x + pad_left == (out_width - 1) * stride_x;
    const int ends_image = ends_line & (row.y + pad_top == (out_height - 1) * stride_y);
    const int x = ends_line ? -pad_left : row.x + stride_x, y = ends_image ? -pad_top : ends_line ? row.y + stride_y : row.y;
    return (RowOfA)(x, y, ROW_START(row) + (x - row.x) * x_stride + (y - row.y) * y_stride + (ends_image ? image_stride : 0), 0);
}
#endif

KERNEL(gemm_register) {
    UNPACK_ARGUMENTS();
    FIND_TILE();
    AWAIT_INPUTS();
    if (ROW(0) >= rows || COL(0) >= cols) return;

    RowOfA a_rows[ITEM_ROWS];
    int b_at[QUADS];
    EACH_ROW if (!GATHER || i % ROW_RUN == 0) a_rows[i] = row_of_a(ARGUMENTS, batch, ROW(i));
    EACH_QUAD b_at[j] = START_OF_B(COL(j));
    Depth position = depth_at(ARGUMENTS, first);
    DECLARE_SUMS();
    int k = first;
    NO_UNROLL while (k < end) {
        const int stop = LEAST(k + PERIOD, end);
        START_PERIOD(k);
        // A leg lies within one tap of a window, so that its rows are found once.
        NO_UNROLL do {
#if GATHER
            const int leg_end = LEAST(stop, k + channels - CHANNEL(position));
            int starts[ITEM_ROWS];
            EACH_ROW {
                if (i % ROW_RUN) a_rows[i] = next_row_of_a(ARGUMENTS, a_rows[i - 1]);
                starts[i] = A_EXISTS(a_rows[i], position) & (ROW(i) < rows) ? A_ADDRESS(a_rows[i], position) - k : NOWHERE;
            }
            position = advance(ARGUMENTS, position, (Depth)(0, leg_end - k));
#define PIECE_OF_ROW(i, level) (starts[i] != NOWHERE ? PIECE_AT(starts[i] + (level)) : (uint4)0)
#else
            const int leg_end = stop;
#define PIECE_OF_ROW(i, level) (word == 0 || (level) < depth ? PIECE_AT(ROW_START(a_rows[i]) + (level)) : (uint4)0)
#endif
            NO_UNROLL for (; k < leg_end; k += STRETCH) {
                uint4 a[ITEM_ROWS], runs[QUADS][RUN_SIZE];
                UNROLL for (int word = 0; word < STRETCH / WORD_LEVELS; word++) {
                    const int level = k + word * WORD_LEVELS;
                    if (word % PIECE_WORDS == 0) EACH_ROW a[i] = PIECE_OF_ROW(i, level);
                    EACH_QUAD {
                        if (word % RUN_WORDS == 0) FETCH_RUN(runs[j], b_at[j] + level * PANEL);
                        const uint4 b = WORDS_OF_RUN(runs[j], word % RUN_WORDS);
                        EACH_ROW ADD_WORDS(i, j, LANE_OF(a[i], word % PIECE_WORDS), b);
                    }
                }
            }
        } while (GATHER && k < stop);
        END_PERIOD(k >= end);
    }
    {
        AFRESH(own_row, k); AFRESH(own_col, k); AFRESH(batch, k); AFRESH(rows, k);
#if GATHER
        AFRESH(out_width, k); AFRESH(out_height, k); AFRESH(channels, k);
#endif
        FINISH_TILE();
    }
}
