// Convolution in narrow groups, on CPUs. As a product each group would copy its windows for a few filters
// only; here the input is read where it lies, and one vector of 16 filters may span several groups.
// Each run of PART filters lies in one group. The weights are packed as [panel, tap, channel, 16].
// With IN_ONE_VECTOR a group is PART channels as well, so a vector's inputs are one load and a shuffle for each channel.
#define PARTS (16 / PART)
// From the second operand, since Oclgrind 21.10 takes lane 11 of a shuffle for uninitialised.
#define QUARTER(first, channel) 16 + first + channel, 16 + first + channel, 16 + first + channel, 16 + first + channel
#define TERM(channel) sums[i] += FROM_GLOBAL(16, weights + 16 * channel) * __builtin_shufflevector( \
    inputs, inputs, QUARTER(0, channel), QUARTER(4 / PART * PART, channel), QUARTER(8, channel), QUARTER(12 / PART * PART, channel));

KERNEL(conv_grouped) {
    UNPACK_ARGUMENTS();
    const int shares = (cols + block_cols - 1) / block_cols, share = GLOBAL_ID % shares;
    const int top = GLOBAL_ID / shares * BLOCK_ROWS, my_rows = LEAST(BLOCK_ROWS, rows - top);
    const int taps = window_height * window_width;

    __global const float *pixels[MOST_TAPS * BLOCK_ROWS];
    for (int row = 0; row < BLOCK_ROWS; row++) {
        const int at = top + LEAST(row, my_rows - 1), line = at / out_width;
        const int first_y = line % out_height * stride_y - pad_top, first_x = at % out_width * stride_x - pad_left;
        const int image = x_offset + line / out_height * image_stride;
        for (int tap_y = 0; tap_y < window_height; tap_y++)
            for (int tap_x = 0; tap_x < window_width; tap_x++) {
                const int y = first_y + tap_y * dilation_y, x = first_x + tap_x * dilation_x;
                const int exists = (uint)y < (uint)height && (uint)x < (uint)width;
                pixels[(tap_y * window_width + tap_x) * BLOCK_ROWS + row] =
                    exists ? X_POINTER + (image + y * y_stride + x * x_stride) : ZEROS_POINTER;
            }
    }

    for (int col = share * block_cols; col < LEAST(cols, (share + 1) * block_cols); col += 16) {
        long first_channel[PARTS];
        UNROLL for (int part = 0; part < PARTS; part++)
            first_channel[part] = LEAST(col + part * PART, cols - 1) / group_cols * group_channels;
        for (int row = 0; row < my_rows; row += ITEM_ROWS) {
            __global const float *weights = WEIGHT_POINTER + col * taps * group_channels;
            float16 sums[ITEM_ROWS];
            UNROLL for (int i = 0; i < ITEM_ROWS; i++) sums[i] = 0.0f;
            NO_UNROLL for (int tap = 0; tap < taps; tap++) {
                __global const float *pixel[ITEM_ROWS];
                UNROLL for (int i = 0; i < ITEM_ROWS; i++) pixel[i] = pixels[tap * BLOCK_ROWS + row + i];
#if IN_ONE_VECTOR && defined(__clang__)
                UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
                    const float16 inputs = FROM_GLOBAL(16, pixel[i] + col);
                    TERM(0) TERM(1) TERM(2) TERM(3)
#if PART == 8
                    TERM(4) TERM(5) TERM(6) TERM(7)
#endif
                }
                weights += 16 * PART;
#else
                UNROLL_BY(TRIP) for (long channel = 0; channel < group_channels; channel++, weights += 16) {
                    const float16 weight = LOAD_FLOATS(16, __global, weights);
                    UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
                        float16 inputs = pixel[i][first_channel[0] + channel];
                        UNROLL for (int part = 1; part < PARTS; part++)
                            inputs = LANE_NUMBERS16 < part * PART ? inputs : (float16)pixel[i][first_channel[part] + channel];
                        sums[i] += inputs * weight;
                    }
                }
#endif
            }
            float16 finished[ITEM_ROWS];  // a copy, so that the sums stay in registers
            UNROLL for (int i = 0; i < ITEM_ROWS; i++) finished[i] = sums[i];
            NO_UNROLL for (int i = 0; i < LEAST(ITEM_ROWS, my_rows - row); i++)
                epilogue(ARGUMENTS, top + row + i, col, finished[i]);
        }
    }
}
