// Depthwise convolution and pooling. An item is LANES channels of PIXELS neighbouring output pixels.
#if IS_MAX
#define NEUTRAL ((VECTOR)(-INFINITY))
#define ADD_TAP(total, pixel, weight) LARGER(pixel, total)
#elif WEIGHTED
#define NEUTRAL ((VECTOR)(0.0f))
#define ADD_TAP(total, pixel, weight) ((total) + (pixel) * (weight))
#else
#define NEUTRAL ((VECTOR)(0.0f))
#define ADD_TAP(total, pixel, weight) ((total) + (pixel))
#endif
#if !WEIGHTED
#define LOAD_WEIGHT(at) NEUTRAL
#endif
#define REACH ((PIXELS - 1) * STRIDE_X + (WINDOW_WIDTH - 1) * DILATION_X + 1)

// `inside` promises that no pixel under the windows is padding.
INLINE void slide(PARAMETERS, int image, int out_y, int out_x, int channel, const int inside) {
    const int left = out_x * STRIDE_X - pad_left;
    VECTOR totals[PIXELS];
    UNROLL for (int pixel = 0; pixel < PIXELS; pixel++) totals[pixel] = NEUTRAL;
#if DEVICE_IS_CPU
    NO_UNROLL  // as fast there, and less to compile
#elif SMALL_WINDOW
    UNROLL_BY(LINES_AT_ONCE)
#endif
    for (int tap_y = 0; tap_y < WINDOW_HEIGHT; tap_y++) {
        const int y = out_y * STRIDE_Y - pad_top + tap_y * DILATION_Y;
        const int line = x_offset + image * image_stride + y * y_stride + channel;
        const int line_exists = inside || (uint)y < (uint)height;
        if (DEVICE_IS_CPU && !line_exists) continue;
#if SMALL_WINDOW
        // Neighbouring windows overlap, so each column is loaded once.
        VECTOR columns[REACH];
        UNROLL for (int at = 0; at < REACH; at++) {
            const int exists = inside | (line_exists & ((uint)(left + at) < (uint)width));
#ifdef LOAD_X_IF
            columns[at] = LOAD_X_IF(line + (left + at) * x_stride, exists);
#else
            // Loading somewhere in any case avoids a branch, so that all the loads travel at once.
            const VECTOR loaded = LOAD_X(exists ? line + (left + at) * x_stride : x_offset);
            columns[at] = exists ? loaded : NEUTRAL;
#endif
        }
#ifdef PREFETCH_X
        // A CPU does not foresee loads that lie a pixel apart, so each item asks for a share of the next columns.
        const int share = line - channel + (left + REACH) * x_stride + channel * PIXELS * STRIDE_X;
        if (inside && x_is_uncached) UNROLL for (int at = 0; at < PIXELS * STRIDE_X; at++) PREFETCH_X(share + at * LANES);
#endif
        UNROLL for (int tap_x = 0; tap_x < WINDOW_WIDTH; tap_x++) {
            const VECTOR weight = LOAD_WEIGHT((tap_y * WINDOW_WIDTH + tap_x) * weight_pitch + channel);
            UNROLL for (int pixel = 0; pixel < PIXELS; pixel++)
                totals[pixel] = ADD_TAP(totals[pixel], columns[pixel * STRIDE_X + tap_x * DILATION_X], weight);
        }
#else
        for (int tap_x = 0; tap_x < WINDOW_WIDTH && line_exists; tap_x++) {
            const int x = left + tap_x * DILATION_X;
            if ((uint)x >= (uint)width) continue;
            const VECTOR pixel = LOAD_X(line + x * x_stride);
            const VECTOR weight = LOAD_WEIGHT((tap_y * WINDOW_WIDTH + tap_x) * weight_pitch + channel);
            totals[0] = ADD_TAP(totals[0], pixel, weight);
        }
#endif
    }
    const int row = (image * out_height + out_y) * out_width + out_x;
    int has_overflowed = 0;
    UNROLL for (int pixel = 0; pixel < PIXELS; pixel++)
        if (out_x + pixel < out_width) {
            const RESULT result = element(ARGUMENTS, row + pixel, channel, totals[pixel]);
            store(ARGUMENTS, row + pixel, channel, result);
            has_overflowed |= OVERFLOWS(channel, result);
        }
    REPORT_OVERFLOW(has_overflowed);
}

KERNEL(slide_window) {
    UNPACK_ARGUMENTS();
    const uint runs = (out_width + PIXELS - 1) / PIXELS;
#if DEVICE_IS_CPU
    const int end = LEAST(((int)GLOBAL_ID + 1) * span, lines);
    for (int line = GLOBAL_ID * span; line < end; line++) {
        const int image = line / out_height, out_y = line % out_height;
        const int top = out_y * STRIDE_Y - pad_top, bottom = top + (WINDOW_HEIGHT - 1) * DILATION_Y;
        for (int out_x = 0; out_x < out_width; out_x += PIXELS) {
            const int left = out_x * STRIDE_X - pad_left;
            if (SMALL_WINDOW && top >= 0 && bottom < height && left >= 0 && left + REACH <= width)
                for (int at = 0; at < pixel_items; at++) slide(ARGUMENTS, image, out_y, out_x, at * LANES, 1);
            else
                for (int at = 0; at < pixel_items; at++) slide(ARGUMENTS, image, out_y, out_x, at * LANES, 0);
        }
    }
#else
    const uint item = GLOBAL_ID, run = item / pixel_items, line = run / runs, image = line / out_height;
#if IS_STAGE && WEIGHTED
    for (int at = item * 32; at < WINDOW_HEIGHT * WINDOW_WIDTH * weight_pitch; at += lines * runs * pixel_items * 32)
        PREFETCH(WEIGHT_POINTER + at);
#endif
    AWAIT_INPUTS();
    if (line >= lines) return;
    slide(ARGUMENTS, image, line - image * out_height, (run - line * runs) * PIXELS,
          (item - run * pixel_items) * LANES, 0);
#endif
}
