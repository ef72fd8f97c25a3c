// Convolution of up to four channels, on CPUs. As a product, copying each window would take as long as
// multiplying it, and the texel's spare lanes would be multiplied too. Here a strip of the input is copied once
// for BLOCK_PIXELS of an output line. The weights are packed as [panel, tap, channel, PANEL].
#define VECTORS (PANEL / 16)
#define COLUMNS_UNDER(pixels) (((pixels) - 1) * STRIDE_X + WINDOW_WIDTH)
#define STRIP_PITCH (COLUMNS_UNDER(BLOCK_PIXELS) * 4)

INLINE void stage_line(PARAMETERS, int image, int y, int left, int count, float *to) {
    const int from = x_offset + image * image_stride + y * y_stride;
    const int first = LEAST(MOST(-left, 0), count), end = (uint)y < (uint)height ? LEAST(width - left, count) : 0;
    int column = 0;
    NO_UNROLL for (; column < first; column++) TO_ARRAY(4, to + 4 * column, (float4)0.0f);
    if (x_stride == 4)
        NO_UNROLL for (; column + 4 <= end; column += 4) TO_ARRAY(16, to + 4 * column, LOAD_FOUR_TEXELS(from + (left + column) * 4));
    NO_UNROLL for (; column < count; column++)
        TO_ARRAY(4, to + 4 * column, column < end ? LOAD_TEXEL(from + (left + column) * x_stride) : (float4)0.0f);
}

KERNEL(conv_stem) {
    UNPACK_ARGUMENTS();
    float16 strip[WINDOW_HEIGHT * STRIP_PITCH / 16 + 1];
    const int blocks = (out_width + BLOCK_PIXELS - 1) / BLOCK_PIXELS;
    const int end = LEAST(((int)GLOBAL_ID + 1) * span, lines * blocks);
    for (int item = GLOBAL_ID * span; item < end; item++) {
        const int line = item / blocks, out_x = item % blocks * BLOCK_PIXELS, pixels = LEAST(BLOCK_PIXELS, out_width - out_x);
        const int top = line % out_height * stride_y - pad_top, columns = COLUMNS_UNDER((pixels + ITEM_ROWS - 1) / ITEM_ROWS * ITEM_ROWS);
        NO_UNROLL for (int tap_y = 0; tap_y < WINDOW_HEIGHT; tap_y++)
            stage_line(ARGUMENTS, line / out_height, top + tap_y * dilation_y, out_x * STRIDE_X - pad_left, columns,
                       (float *)strip + tap_y * STRIP_PITCH);
        for (int left = 0; left < cols; left += PANEL)
            for (int pixel = 0; pixel < pixels; pixel += ITEM_ROWS) {
                __global const float *weights = WEIGHT_POINTER + left * (WINDOW_HEIGHT * WINDOW_WIDTH * CHANNELS);
                const int row = line * out_width + out_x + pixel;
                float16 sums[ITEM_ROWS][VECTORS];
                UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                    UNROLL for (int j = 0; j < VECTORS; j++) sums[i][j] = 0.0f;
                if (output_is_uncached)
                    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                        UNROLL for (int j = 0; j < VECTORS; j++) PREFETCH_OUTPUT((row + ITEM_ROWS + i) * output_pitch + left + j * 16);
                NO_UNROLL for (int tap_y = 0; tap_y < WINDOW_HEIGHT; tap_y++) {
                    const float *texel = (const float *)strip + tap_y * STRIP_PITCH + pixel * STRIDE_X * 4;
                    NO_UNROLL for (int tap_x = 0; tap_x < WINDOW_WIDTH; tap_x++, texel += 4)
                        UNROLL for (int channel = 0; channel < CHANNELS; channel++, weights += PANEL)
                            UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                                UNROLL for (int j = 0; j < VECTORS; j++)
                                    sums[i][j] += texel[i * STRIDE_X * 4 + channel] * FROM_GLOBAL(16, weights + j * 16);
                }
                float16 finished[ITEM_ROWS][VECTORS];  // a copy, so that the sums stay in registers
                UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                    UNROLL for (int j = 0; j < VECTORS; j++) finished[i][j] = sums[i][j];
                NO_UNROLL for (int j = 0; j < VECTORS && left + j * 16 < cols; j++)
                    NO_UNROLL for (int i = 0; i < LEAST(ITEM_ROWS, pixels - pixel); i++)
                        epilogue(ARGUMENTS, row + i, left + j * 16, finished[i][j]);
            }
    }
}
