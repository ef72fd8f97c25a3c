// The product for CPUs. One work-item takes `block_rows` rows of `block_panels` panels, BLOCK_DEPTH at
// a time so that both operands stay in cache, and holds ITEM_ROWS x PANEL sums in vector registers.
// Operands that are not plain float matrices are first staged as such.
// With INTEGER_SUMS they are bytes, B's zero points lie in a row after its last, and blocks add up in int.
// With BYTE_DOT, an element is four bytes in the bits of a float, unsigned in A and signed in B. B has its zero
// points taken off. A has not, so padding holds A's, and each column's total, at `totals_at`, makes up for it.
// With PAIR_DOT, an element is two shorts, with their zero points off.
#define VECTORS (PANEL / 16)
#define SHORTENS_TILES (ITEM_ROWS > 4)

#if BYTE_DOT
#define A_PADDING ((float16)as_float((uchar)(A_ZERO + A_SHIFT) * 0x01010101u))
#define ADD_PRODUCT(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"((float16)(a)), "v"(b))
#elif PAIR_DOT
#define A_PADDING 0.0f
#define ADD_PRODUCT(sum, a, b) sum = as_float16(as_int16(sum) + PAIR_SUMS(a, b))
#else
#define A_PADDING 0.0f
#define ADD_PRODUCT(sum, a, b) sum += (a) * (b)
#endif

#if STAGE_A
#define A_SPACE __private
#else
#define A_SPACE __global
#endif
#if STAGE_B
#define B_SPACE __private
#else
#define B_SPACE __global
#endif

#if !INTEGER_SUMS && !BYTE_DOT && !PAIR_DOT
#define AS_SUMS(bits) (bits)
#elif LANES == 16
#define AS_SUMS(bits) as_int16(bits)
#else
#define AS_SUMS(bits) as_int4(bits)
#endif

#if STAGE_A
// Copies `count` elements of a row, a contiguous run at a time. Each run may spill into the next one's place.
INLINE void stage_row(PARAMETERS, RowOfA row, Depth position, int count, float *to) {
#if GATHER
    // Away from the edges, a whole line of the window is one run.
    const int by_lines = dilation_x * x_stride == channels && row.x >= 0 &&
                         row.x + (window_width - 1) * dilation_x < width;
    // A first layer has few channels, so finding each run would take longer than multiplying it.
    if (by_lines && count == depth && row.y >= 0 && row.y + TAP_Y((Depth)(taps - 1, 0)) < height) {
        const int run = window_width * channels;
        NO_UNROLL for (int done = 0, from = ROW_START(row); done < count; done += run, from += dilation_y * y_stride)
            NO_UNROLL for (int at = 0; at < run; at += 16) TO_ARRAY(16, to + done + at, LOAD_A(from + at));
        return;
    }
#endif
    for (int done = 0; done < count;) {
#if GATHER
        const int run_taps = by_lines ? window_width - TAP_IN_LINE(position) : 1;
        const int run = LEAST(run_taps * channels - CHANNEL(position), count - done);
#else
        const int run_taps = 0, run = count;
#endif
        const int from = A_ADDRESS(row, position), exists = A_EXISTS(row, position);
        NO_UNROLL for (int at = 0; at < run; at += 16) TO_ARRAY(16, to + done + at, exists ? LOAD_A(from + at) : A_PADDING);
        done += run;
        TAP(position) += run_taps, CHANNEL(position) = 0;
    }
}
#endif

// Narrow tiles are bound by the instructions that a core can issue, so they take more levels for each loop's trip.
#if VECTORS == 1 && !BYTE_DOT && !PAIR_DOT
#define TRIP 4
#else
#define TRIP 2
#endif
#define B_IS_HALF (STAGE_B && !PACKED && !INTEGER_SUMS)
#if B_IS_HALF
// Staging would otherwise wait for memory, which with few rows takes as long as the sums.
#define FETCH_AHEAD(level) UNROLL for (int line = 0; line < TRIP * PANEL; line += 32) PREFETCH(B_POINTER + next_at + (level) * PANEL + line)
#elif STAGE_B
#define FETCH_AHEAD(level)
#else
#define FETCH_AHEAD(level) PREFETCH(ahead); PREFETCH(ahead + half_step); ahead += 2 * half_step
#endif
#define SUM_TILE(tile_height) \
    NO_UNROLL for (long level = 0; level < count; level += TRIP) { \
        FETCH_AHEAD(level); \
        UNROLL for (int turn = 0; turn < TRIP; turn++) { \
            float16 b[VECTORS]; \
            UNROLL for (int j = 0; j < VECTORS; j++) b[j] = LOAD_FLOATS(16, B_SPACE, b_panel + (level + turn) * PANEL + j * 16); \
            UNROLL for (int i = 0; i < (tile_height); i++) \
                UNROLL for (int j = 0; j < VECTORS; j++) ADD_PRODUCT(sums[i][j], a[i][level + turn], b[j]); \
        } \
    }

KERNEL(gemm_panel) {
    UNPACK_ARGUMENTS();
    const int panels = (cols + PANEL - 1) / PANEL;
    const int down = (rows + block_rows - 1) / block_rows, across = (panels + block_panels - 1) / block_panels;
    // Neighbouring work-items share the larger operand.
    const int id = GLOBAL_ID, batch = id / (down * across);
    const int top = (rows > cols ? id / across % down : id % down) * block_rows;
    const int first_panel = (rows > cols ? id % across : id / down % across) * block_panels;
    const int my_rows = LEAST(block_rows, rows - top), my_panels = LEAST(block_panels, panels - first_panel);

    // The last tiles are a row short, if that spares the very last one from being mostly empty.
    const int tiles = (my_rows + ITEM_ROWS - 1) / ITEM_ROWS;
    const int full_rows = (my_rows - tiles * (ITEM_ROWS - 1)) * ITEM_ROWS;

    // The first few row tiles each fetch a share of the next block of B.
    const int shares = TRIP == 2 ? VECTORS : tiles < 4 ? 2 : 4, share_step = TRIP * PANEL / shares;

    A_SPACE const float *starts[MOST_ROWS];
    float16 carried[CARRIED_SUMS / 16];
#if STAGE_A
    float16 staged_a[MOST_ROWS * BLOCK_DEPTH / 16 + 1];
#endif
#if STAGE_B
    float16 staged_b[BLOCK_DEPTH * VECTORS];
#endif
    for (int k = 0; k < depth; k += BLOCK_DEPTH) {
        const int count = LEAST(BLOCK_DEPTH, depth - k), is_last = k + count == depth;
#if STAGE_A
        const Depth position = depth_at(ARGUMENTS, k);
#if GATHER
        RowOfA pixel;
        for (int row = 0, in_line = 0; row < my_rows; row++, in_line--, pixel.x += stride_x, ROW_START(pixel) += stride_x * x_stride) {
            if (!in_line) pixel = row_of_a(ARGUMENTS, batch, top + row), in_line = out_width - (first_row + top + row) % out_width;
            stage_row(ARGUMENTS, pixel, position, count, (float *)staged_a + row * BLOCK_DEPTH);
        }
#else
        for (int row = 0; row < my_rows; row++)
            stage_row(ARGUMENTS, row_of_a(ARGUMENTS, batch, top + row), position, count, (float *)staged_a + row * BLOCK_DEPTH);
#endif
#endif
        NO_UNROLL for (int row = 0; row < tiles * ITEM_ROWS; row++)
#if STAGE_A
            starts[row] = (__private const float *)staged_a + LEAST(row, my_rows - 1) * BLOCK_DEPTH;
#else
            starts[row] = A_POINTER + ROW_START(row_of_a(ARGUMENTS, batch, top + row)) + k;
#endif
        for (int panel = 0; panel < my_panels; panel++) {
            const int left = (first_panel + panel) * PANEL, b_at = COLUMN_OF_B(batch, left) + k * PANEL;
            const long next_at = b_at + (panel + 1 < my_panels ? packed_depth : BLOCK_DEPTH - panel * packed_depth) * PANEL;
#if STAGE_B
#if PACKED && SCALE_BLOCK % PER_WORD == 0
            NO_UNROLL for (int level = 0; level < count; level += PER_WORD)
                UNROLL for (int j = 0; j < VECTORS; j++) {
                    const uint flat = b_at / PANEL + level, block = flat / SCALE_BLOCK * PANEL + 16 * j;
                    const uint16 words = WORDS_AT(B_POINTER + flat / PER_WORD * PANEL + 16 * j);
                    const float16 zeros = zeros_of(PACKED_B, block), scales = scales_of(PACKED_B, block);
                    UNROLL for (int index = 0; index < PER_WORD; index++)
                        staged_b[(level + index) * VECTORS + j] = CENTRED(words, index, zeros, 1.0f) * scales;
                }
#else
            for (int at = 0; at < count * VECTORS; at++) staged_b[at] = LOAD_B(b_at + at * 16);
#endif
#if INTEGER_SUMS
            UNROLL for (int j = 0; j < VECTORS; j++) {
                const float16 zero = LOAD_B(b_at + (depth - k) * PANEL + j * 16);
                for (int level = 0; level < count; level++) staged_b[level * VECTORS + j] -= zero;
            }
#endif
            __private const float *b_panel = (__private const float *)staged_b;
#else
            __global const float *b_panel = B_POINTER + b_at;
            __global const float *b_next = B_POINTER + next_at;
#endif
            for (int row = 0, share = 0, tile_height; row < my_rows; row += tile_height, share = share + 1 < shares ? share + 1 : 0) {
                tile_height = !SHORTENS_TILES || row < full_rows ? ITEM_ROWS : ITEM_ROWS - 1;
                A_SPACE const float *a[ITEM_ROWS];
                float16 sums[ITEM_ROWS][VECTORS];
                float16 *kept = carried + (depth > BLOCK_DEPTH ? (panel * block_rows + row) * VECTORS : 0);
                UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
                    a[i] = starts[row + i];
                    UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] = 0.0f;
                }
#ifdef PREFETCH_OUTPUT
                // The lines that the tile will be stored in arrive while it is summed.
                const int corner = (first_row + batch * batch_rows + top + row) * output_pitch + batch * batch_cols + left;
                if (is_last && output_is_uncached)
                    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                        UNROLL for (int j = 0; j < VECTORS; j++) PREFETCH_OUTPUT(corner + i * output_pitch + j * 16);
#endif
#if !STAGE_B
                __global const float *ahead = b_next + share * (count / TRIP * share_step);
                long half_step = share_step / 2;
#if defined(PREFETCH_A) && !STAGE_A
                // Where short rows stream from memory, the next tiles' are needed sooner.
                if (a_is_uncached && count == depth && !panel) ahead = a[0] + ITEM_ROWS * a_row_stride, half_step = 16;
#endif
#endif
                if (tile_height == ITEM_ROWS) SUM_TILE(ITEM_ROWS)
                else SUM_TILE(ITEM_ROWS - 1)
#if BYTE_DOT
                UNROLL for (int j = 0; j < VECTORS; j++) {
                    const int column = batch * panels * PANEL + left + j * 16;
                    const int16 excess = as_int16(FROM_GLOBAL(16, B_POINTER + totals_at + column)) * (A_ZERO + A_SHIFT);
                    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                        sums[i][j] = as_float16(as_int16(sums[i][j]) + (k > 0 ? as_int16(kept[i * VECTORS + j]) : -excess));
                }
#elif PAIR_DOT
                if (k > 0) {
                    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                        UNROLL for (int j = 0; j < VECTORS; j++)
                            sums[i][j] = as_float16(as_int16(sums[i][j]) + as_int16(kept[i * VECTORS + j]));
                }
#elif INTEGER_SUMS
                UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                    UNROLL for (int j = 0; j < VECTORS; j++) {
                        const int16 earlier = k > 0 ? as_int16(kept[i * VECTORS + j]) : (int16)0;
                        sums[i][j] = as_float16(convert_int16(sums[i][j]) + earlier);
                    }
#else
                if (k > 0) {
                    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                        UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] += kept[i * VECTORS + j];
                }
#endif
                UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                    UNROLL for (int j = 0; j < VECTORS; j++) kept[i * VECTORS + j] = sums[i][j];
                if (!is_last) continue;
                const int tile_rows = LEAST(tile_height, my_rows - row), tile_cols = LEAST(PANEL, cols - left);
                NO_UNROLL for (int i = 0; i < tile_rows; i++)
                    NO_UNROLL for (int col = 0; col < tile_cols; col += LANES)
                        EPILOGUE(batch, top + row + i, left + col,
                               AS_SUMS(FROM_ARRAY(LANES, (float *)kept + i * PANEL + col)));
            }
        }
    }
}
