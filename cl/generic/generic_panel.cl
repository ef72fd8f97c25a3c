// A generic product or convolution for CPUs. A work-item takes `item_rows` rows and `item_cols` columns. It copies
// EXACT_TERMS levels of B into a panel at a time, so that B needs no layout of its own. One row reads B where it lies.
#define PANEL_COLS (16 * VECTORS)
#define TILE_ROWS 6
#define AT(array) FROM_ARRAY(16, array)

INLINE float16 floats_at(const Buffer *buffers, const int *numbers, int at) {
    return bits == 32 ? FROM_GLOBAL(16, START_OF(const float, b_buffer) + at) : load_loose_halves16(START_OF(const half, b_buffer) + at);
}

// Sixteen codes of four or eight bits. `flip` is 128 if they are signed, and else 0.
INLINE float16 codes_at(const Buffer *buffers, const int *numbers, int at, int flip) {
    __global const uchar *bytes = START_OF(const uchar, b_buffer);
    uint16 codes;
    if (bits == 8) {
        const uint4 words = as_uint4(LOAD_VECTOR(uchar, 16, __global, bytes + at));
        codes = words.s0000111122223333 >> as_uint16(LANE_NUMBERS16 % 4 * 8) & 255;
    } else {
        codes = as_uint2(LOAD_VECTOR(uchar, 8, __global, bytes + at / 2)).s0000000011111111 >> as_uint16(LANE_NUMBERS16 % 8 * 4) & 15;
    }
    return as_float16(codes ^ (0x4b000000u | flip)) - (8388608.0f + flip);
}

// `count` weights from `at` on: of neighbouring columns if `is_across`, else of neighbouring channels.
OUTLINED void read_weights(const Buffer *buffers, const int *numbers, int at, int col, int channel, int count, int is_across, float *to) {
    const int stride = is_across ? b_col : b_channel;
    int done = 0;
    if (stride == 1 && bits >= 16) {
        ONE_BY_ONE for (; done + 16 <= count; done += 16) TO_ARRAY(16, to + done, floats_at(buffers, numbers, at + done));
    } else if (stride == 1 && is_integer) {
        __global const float *zeros = START_OF(const float, zeros_buffer) + col;
        const int flip = CODE_VALUES[128] < 0 ? 128 : 0;
        ONE_BY_ONE for (; done + 16 <= count; done += 16)
            TO_ARRAY(16, to + done, codes_at(buffers, numbers, at + done, flip) - (is_across ? FROM_GLOBAL(16, zeros + done) : (float16)*zeros));
    } else if (has_plain_codes && !is_across) {
        int block = (uint)channel / (uint)block_size, left = block_size * (block + 1) - channel;
        __global const float *zeros = START_OF(const float, zeros_buffer) + col * zero_col;
        __global const float *scales = START_OF(const float, scales_buffer) + col * scale_col;
        ONE_BY_ONE for (; done + 16 <= count; done += 16) {
            TO_ARRAY(16, to + done, (codes_at(buffers, numbers, at + done, 0) - zeros[block * zero_block]) * scales[block]);
            if (!(left -= 16)) block++, left = block_size;
        }
    }
    if (bits == 32) {
        __global const float *from = START_OF(const float, b_buffer) + at;
        ONE_BY_ONE for (; done < count; done++) to[done] = from[done * stride];
    }
    ONE_BY_ONE for (; done < count; done++)
        to[done] = weight_at(buffers, numbers, at + done * stride, col + done * is_across, channel + done * !is_across);
}

INLINE void one_row(const Buffer *buffers, const int *numbers, Batch batch, int first_col, int count, float *sums) {
    __global const float *row = A_START + batch.x;
    __global float *results = START_OF(float, c_buffer) + batch.z + first_col;
    if (b_col == 1 && bits >= 16) {
        const int whole = count / 16 * 16;
        ONE_BY_ONE for (int col = 0; col < count; col += 16) TO_ARRAY(16, sums + col, (float16)0.0f);
        ONE_BY_ONE for (int level = 0; level < channels;) {
            const int at = batch.y + first_col + level * b_channel;
            if (level + 4 <= channels && whole == count && bits == 32) {
                __global const float *from = START_OF(const float, b_buffer) + at;
                const float4 a = FROM_GLOBAL(4, row + level);
                const size_t apart = b_channel;
                ONE_BY_ONE for (int col = 0; col < count; col += 16, from += 16) {
                    UNROLL for (int ahead = 4; ahead < 8; ahead++) PREFETCH(from + ahead * apart);
                    const float16 four = a.x * FROM_GLOBAL(16, from) + a.y * FROM_GLOBAL(16, from + apart) +
                                         a.z * FROM_GLOBAL(16, from + 2 * apart) + a.w * FROM_GLOBAL(16, from + 3 * apart);
                    TO_ARRAY(16, sums + col, AT(sums + col) + four);
                }
                level += 4;
            } else {
                float *line = sums + MOST_ROW_COLS;
                read_weights(buffers, numbers, at, first_col, level, count, 1, line);
                ONE_BY_ONE for (int col = 0; col < count; col += 16) TO_ARRAY(16, sums + col, AT(sums + col) + row[level] * AT(line + col));
                level++;
            }
        }
        ONE_BY_ONE for (int col = 0; col < count; col++) results[col] = sums[col];
        return;
    }
    ONE_BY_ONE for (int col = 0; col < count; col++) {
        float16 lanes = 0.0f;
        float rest = 0.0f;
        ONE_BY_ONE for (int first = 0; first < channels; first += MOST_ROW_COLS) {
            const int levels = LEAST(channels - first, MOST_ROW_COLS);
            read_weights(buffers, numbers, batch.y + (first_col + col) * b_col + first * b_channel, first_col + col, first, levels, 0, sums);
            int level = 0;
            ONE_BY_ONE for (; level + 16 <= levels; level += 16) lanes += FROM_GLOBAL(16, row + first + level) * AT(sums + level);
            ONE_BY_ONE for (; level < levels; level++) rest += row[first + level] * sums[level];
        }
        const float8 eight = lanes.lo + lanes.hi;
        const float4 four = eight.lo + eight.hi;
        results[col] = four.x + four.y + (four.z + four.w) + rest;
    }
}

INLINE void fill_panel(const Buffer *buffers, const int *numbers, int at, int col, int count, int channel, int levels, float *panel) {
    if (count < PANEL_COLS)  // what lies there may be subnormal, and so slow
        ONE_BY_ONE for (int place = 0; place < levels * PANEL_COLS; place += 16) TO_ARRAY(16, panel + place, (float16)0.0f);
    if (b_col == 1) {
        ONE_BY_ONE for (int level = 0; level < levels; level++)
            read_weights(buffers, numbers, at + level * b_channel, col, channel + level, count, 1, panel + level * PANEL_COLS);
        return;
    }
    float line[EXACT_TERMS];
    ONE_BY_ONE for (int lane = 0; lane < count; lane++) {
        read_weights(buffers, numbers, at + lane * b_col, col + lane, channel, levels, 0, line);
        ONE_BY_ONE for (int level = 0; level < levels; level++) panel[level * PANEL_COLS + lane] = line[level];
    }
}

INLINE void add_to_row(const int *numbers, const float *sums, __global float *to, int count, int is_first) {
    int col = 0;
    ONE_BY_ONE for (; col + 16 <= count; col += 16) {
        const float16 before = is_first ? (float16)0.0f : FROM_GLOBAL(16, to + col), own = AT(sums + col);
        STORE_VECTOR(float, 16, __global, to + col, is_integer ? as_float16(as_uint16(before) + as_uint16(convert_int16(own))) : before + own);
    }
    ONE_BY_ONE for (; col < count; col++) {
        const float before = is_first ? 0.0f : to[col];
        to[col] = is_integer ? as_float(as_uint(before) + (int)sums[col]) : before + sums[col];
    }
}

GENERIC_KERNEL(generic_panel) {
    float panel[EXACT_TERMS * PANEL_COLS] __attribute__((aligned(64)));
    const int first_col = item % col_items * item_cols, first_row = item / col_items % row_items * item_rows;
    const int index = item / col_items / row_items, count = LEAST(item_cols, cols - first_col);
    const Batch batch = batch_at(numbers, index);
    if (is_one_row) return one_row(buffers, numbers, batch, first_col, count, panel);

    int3 windows[MOST_ITEM_ROWS];
    const int own_rows = LEAST(item_rows, rows - first_row), taps = taps_y * taps_x;
    ONE_BY_ONE for (int row = 0; row < own_rows; row++) windows[row] = window_of(numbers, first_row + row);
    const int taps_at_once = MOST(EXACT_TERMS / channels, 1), own_col = index * group_cols + first_col;
    ONE_BY_ONE for (int first_tap = 0; first_tap < taps; first_tap += taps_at_once)
    ONE_BY_ONE for (int channel = 0; channel < channels; channel += EXACT_TERMS) {
        const int own_taps = LEAST(taps_at_once, taps - first_tap), levels = LEAST(EXACT_TERMS, channels - channel);
        ONE_BY_ONE for (int tap = first_tap; tap < first_tap + own_taps; tap++) {
            const int at = batch.y + first_col * b_col + tap / taps_x * b_tap_y + tap % taps_x * b_tap_x + channel * b_channel;
            fill_panel(buffers, numbers, at, own_col, count, channel, levels, panel + (tap - first_tap) * levels * PANEL_COLS);
        }
        const int first_y = first_tap / taps_x, first_x = first_tap % taps_x;
        ONE_BY_ONE for (int top = 0; top < own_rows; top += TILE_ROWS) {
            float16 sums[TILE_ROWS][VECTORS];
            UNROLL for (int at = 0; at < TILE_ROWS * VECTORS; at++) sums[at / VECTORS][at % VECTORS] = 0.0f;
            const float *weights = panel;
            ONE_BY_ONE for (int tap = 0, tap_y = first_y, tap_x = first_x; tap < own_taps; tap++) {
                __global const float *pixels[TILE_ROWS];
                UNROLL for (int row = 0; row < TILE_ROWS; row++)
                    pixels[row] = pixel_at(buffers, numbers, windows[LEAST(top + row, own_rows - 1)], tap_y, tap_x, batch.x + channel);
                ONE_BY_ONE for (long level = 0; level < levels; level++, weights += PANEL_COLS)
                    UNROLL for (int row = 0; row < TILE_ROWS; row++)
                        UNROLL for (int vector = 0; vector < VECTORS; vector++) sums[row][vector] += pixels[row][level] * AT(weights + 16 * vector);
                if (++tap_x == taps_x) tap_x = 0, tap_y++;
            }
            float tile[TILE_ROWS * PANEL_COLS] __attribute__((aligned(64)));
            UNROLL for (int at = 0; at < TILE_ROWS * VECTORS; at++) TO_ARRAY(16, tile + 16 * at, sums[at / VECTORS][at % VECTORS]);
            __global float *to = START_OF(float, c_buffer) + (batch.z + (first_row + top) * c_row + first_col);
            ONE_BY_ONE for (int row = 0; row < LEAST(TILE_ROWS, own_rows - top); row++, to += c_row)
                add_to_row(numbers, tile + row * PANEL_COLS, to, count, first_tap == 0 && channel == 0);
        }
    }
}
