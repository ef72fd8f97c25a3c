// A generic product or convolution for GPUs. A work-item holds four rows of `item_cols` columns, one or four, which
// lie `col_items` apart, so that neighbours read neighbouring weights.
GENERIC_KERNEL(generic_register) {
    const int first_col = item % col_items, first_row = item / col_items % row_items * 4, index = item / col_items / row_items;
    const Batch batch = batch_at(numbers, index);
    const int4 wanted_cols = first_col + LANE_NUMBERS4 * col_items, own_cols = min(wanted_cols, cols - 1);
    int3 windows[4];
    float4 totals[4];  // the bits of integers, with `is_integer`
    UNROLL for (int row = 0; row < 4; row++) {
        windows[row] = window_of(numbers, LEAST(first_row + row, rows - 1));
        totals[row] = 0.0f;
    }
    NO_UNROLL for (int tap = 0; tap < taps_y * taps_x; tap++)
    NO_UNROLL for (int channel = 0; channel < channels; channel += EXACT_TERMS) {
        const int tap_y = tap / taps_x, tap_x = tap % taps_x, levels = LEAST(EXACT_TERMS, channels - channel);
        int4 at = batch.y + own_cols * b_col + tap_y * b_tap_y + tap_x * b_tap_x + channel * b_channel;
        __global const float *pixels[4];
        float4 sums[4];
        UNROLL for (int row = 0; row < 4; row++) {
            pixels[row] = pixel_at(buffers, numbers, windows[row], tap_y, tap_x, batch.x + channel);
            sums[row] = 0.0f;
        }
        if (bits == 32) {
            __global const float *weights = START_OF(const float, b_buffer);
            UNROLL_BY(4) for (int level = 0; level < levels; level++, at += b_channel) {
                const float4 weight = (float4)(weights[at.x], weights[at.y], weights[at.z], weights[at.w]);
                UNROLL for (int row = 0; row < 4; row++) sums[row] += pixels[row][level] * weight;
            }
        } else NO_UNROLL for (int level = 0; level < levels; level++, at += b_channel) {
#define WEIGHT(lane) weight_at(buffers, numbers, at.lane, index * group_cols + own_cols.lane, channel + level)
            float4 weight = WEIGHT(x);
            if (item_cols > 1) weight.yzw = (float3)(WEIGHT(y), WEIGHT(z), WEIGHT(w));
            UNROLL for (int row = 0; row < 4; row++) sums[row] += pixels[row][level] * weight;
        }
        UNROLL for (int row = 0; row < 4; row++)
            totals[row] = is_integer ? as_float4(as_uint4(totals[row]) + as_uint4(convert_int4(sums[row]))) : totals[row] + sums[row];
    }
    UNROLL for (int row = 0; row < 4; row++) {
        if (first_row + row >= rows) break;
        __global int *to = START_OF(int, c_buffer) + (batch.z + (first_row + row) * c_row);
        const int4 words = as_int4(totals[row]);
        to[wanted_cols.x] = words.x;
        if (wanted_cols.y < cols) to[wanted_cols.y] = words.y;
        if (wanted_cols.z < cols) to[wanted_cols.z] = words.z;
        if (wanted_cols.w < cols) to[wanted_cols.w] = words.w;
    }
}
