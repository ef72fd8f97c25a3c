// A depthwise convolution and the pointwise one after it, on CPUs; with EXPANDS, also the one before it.
// A work-item goes down a band of output lines. The input lines under the window wait in a ring, laid out as
// [line, vector of channels, column] with their padding, so no tensor between the parts reaches memory.
// Weights are packed as [panel, depth, column in panel].
#define COLUMNS_UNDER(pixels) (((pixels) - 1) * STRIDE_X + WINDOW_WIDTH)
#define FOR_SUMS(vectors) UNROLL for (int i = 0; i < PIXELS; i++) UNROLL for (int j = 0; j < (vectors); j++)
#define MULTIPLY_TILE(products, vectors, depth, element_of_a, panel) \
    float16 sums[PIXELS][vectors], products[vectors][PIXELS];  /* a copy, so that the sums stay in registers */ \
    FOR_SUMS(vectors) sums[i][j] = 0.0f; \
    UNROLL_BY((vectors) == 1 ? 4 : 2) for (long level = 0; level < (depth); level++) \
        FOR_SUMS(vectors) sums[i][j] += (element_of_a) * FROM_GLOBAL(16, (panel) + (level * (vectors) + j) * 16); \
    FOR_SUMS(vectors) products[j][i] = sums[i][j];

// `count` columns of the depthwise part's input, from `left` on.
INLINE void fill_line(PARAMETERS, int image, int y, int left, int count, float16 *line) {
    const int first = LEAST(MOST(-left, 0), count);
    const int end = (uint)y < (uint)height ? MOST(LEAST(width - left, count), first) : first;
    const int from = x_offset + image * image_stride + y * y_stride + left * x_stride;
#if EXPANDS
    const int row = (image * height + y) * width + left;
    for (int column = first; column < end; column += PIXELS) {
        __global const float *x[PIXELS];
        UNROLL for (int i = 0; i < PIXELS; i++) x[i] = X_POINTER + (from + LEAST(column + i, end - 1) * x_stride);
        for (int vector = 0; vector * 16 < channels; vector += EXPANSION_VECTORS) {
            MULTIPLY_TILE(products, EXPANSION_VECTORS, x_channels, x[i][level], EXPANSION_POINTER + vector * 16 * x_channels)
            NO_UNROLL for (int j = 0; j < EXPANSION_VECTORS && (vector + j) * 16 < channels; j++)
                UNROLL for (int i = 0; i < PIXELS; i++)
                    line[(vector + j) * ring_pitch + column + i] =
                        expanded(ARGUMENTS, row + LEAST(column + i, end - 1), (vector + j) * 16, products[j][i]);
        }
    }
#else
    NO_UNROLL for (int vector = 0; vector * 16 < channels; vector++)
        NO_UNROLL for (int column = first; column < end; column++)
            line[vector * ring_pitch + column] = FROM_GLOBAL(16, X_POINTER + (from + column * x_stride + vector * 16));
#endif
    // The padding comes last, since a tile may have run into it.
    NO_UNROLL for (int column = first ? 0 : end; column < count; column = column + 1 == first ? end : column + 1)
        NO_UNROLL for (int vector = 0; vector * 16 < channels; vector++) line[vector * ring_pitch + column] = 0.0f;
}

// `count` output pixels from `row` on. `under` are the places in the ring of the lines under their windows.
INLINE void finish_tile(PARAMETERS, const float16 *ring, const int *under, int row, int count) {
    float16 tile[PIXELS][MOST_CHANNELS / 16 + 1];
    NO_UNROLL for (int vector = 0; vector * 16 < channels; vector++)
        NO_UNROLL for (int pixel = 0; pixel < PIXELS; pixel += WINDOW_PIXELS) {
            float16 totals[WINDOW_PIXELS];
            UNROLL for (int i = 0; i < WINDOW_PIXELS; i++) totals[i] = 0.0f;
            NO_UNROLL for (int tap_y = 0; tap_y < WINDOW_HEIGHT; tap_y++) {
                const float16 *columns = ring + under[tap_y] + vector * ring_pitch + pixel * STRIDE_X;
                __global const float *weights = DEPTHWISE_POINTER + (vector * WINDOW_HEIGHT + tap_y) * WINDOW_WIDTH * 16;
                UNROLL for (int tap_x = 0; tap_x < WINDOW_WIDTH; tap_x++)
                    UNROLL for (int i = 0; i < WINDOW_PIXELS; i++)
                        totals[i] += columns[i * STRIDE_X + tap_x] * FROM_GLOBAL(16, weights + tap_x * 16);
            }
            UNROLL for (int i = 0; i < WINDOW_PIXELS; i++)
                tile[pixel + i][vector] = filtered(ARGUMENTS, row + LEAST(pixel + i, count - 1), vector * 16, totals[i]);
        }
    for (int left = 0; left < cols; left += 16 * PROJECTION_VECTORS) {
        MULTIPLY_TILE(products, PROJECTION_VECTORS, channels, ((const float *)tile[i])[level], PROJECTION_POINTER + left * channels)
        NO_UNROLL for (int j = 0; j < PROJECTION_VECTORS && left + j * 16 < cols; j++)
            NO_UNROLL for (int i = 0; i < count; i++) epilogue(ARGUMENTS, row + i, left + j * 16, products[j][i]);
    }
}

// The input that the same tile of the next line will need, from `at` on, and the next tile's output.
INLINE void fetch_ahead(PARAMETERS, int at, int row) {
    NO_UNROLL for (int y = 0; x_is_uncached && y < stride_y; y++)
        NO_UNROLL for (int done = 0; done < PIXELS * STRIDE_X * x_stride; done += 16) PREFETCH_X(at + y * y_stride + done);
    NO_UNROLL for (int done = 0; output_is_uncached && done < PIXELS * output_pitch; done += 16)
        PREFETCH_OUTPUT((row + PIXELS) * output_pitch + done);
}

KERNEL(conv_separable) {
    UNPACK_ARGUMENTS();
    float16 ring[RING_VECTORS];
    const int start = GLOBAL_ID * span, end = LEAST(start + span, lines);
    for (int line = start, filled = 0; line < end; line++) {
        const int image = line / out_height / blocks, out_y = line % out_height, out_x = line / out_height % blocks * block_pixels;
        const int pixels = LEAST(block_pixels, out_width - out_x), row = (image * out_height + out_y) * out_width + out_x;
        const int top = out_y * stride_y, left = out_x * STRIDE_X - pad_left;
        if (line == start || !out_y) filled = top;
        NO_UNROLL for (; filled < top + WINDOW_HEIGHT; filled++)
            fill_line(ARGUMENTS, image, filled - pad_top, left, COLUMNS_UNDER((pixels + PIXELS - 1) / PIXELS * PIXELS),
                      ring + filled % WINDOW_HEIGHT * ring_line);
        int under[WINDOW_HEIGHT];
        UNROLL for (int tap_y = 0; tap_y < WINDOW_HEIGHT; tap_y++) under[tap_y] = (top + tap_y) % WINDOW_HEIGHT * ring_line;
        const int next = x_offset + image * image_stride + (filled - pad_top) * y_stride + left * x_stride;
        for (int pixel = 0; pixel < pixels; pixel += PIXELS) {
            fetch_ahead(ARGUMENTS, next + pixel * STRIDE_X * x_stride, row + pixel);
            finish_tile(ARGUMENTS, ring + pixel * STRIDE_X, under, row + pixel, LEAST(PIXELS, pixels - pixel));
        }
    }
}
