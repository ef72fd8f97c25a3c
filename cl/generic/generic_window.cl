// Generic pooling and depthwise convolution, of LANES neighbouring channels at once. A work-item takes `span` such vectors.
#define FLOATS WITH_LANES(float, LANES)

GENERIC_KERNEL(generic_window) {
    __global const float *x = START_OF(const float, x_buffer) + x_offset, *weights = START_OF(const float, weights_buffer);
    const int vectors = (channels + LANES - 1) / LANES, end = item * span + LEAST(span, units - item * span);
    int pixel = item * span / vectors, channel = item * span % vectors * LANES;
    int col = pixel % out_width, line = pixel / out_width % out_height, picture = pixel / out_width / out_height;
    ONE_BY_ONE for (int unit = item * span; unit < end; unit++) {
        FLOATS total = is_max ? -INFINITY : 0.0f;
        ONE_BY_ONE for (int tap_y = 0, y = line * stride_y - pad_y; tap_y < taps_y; tap_y++, y += dilation_y) {
            if ((uint)y >= (uint)height) continue;
            FLOATS part = is_max ? total : 0.0f;  // apart, so that the lines' additions need not wait for each other
            __global const float *from = x + (picture * x_picture + y * x_line + channel);
            ONE_BY_ONE for (int tap_x = 0, at = col * stride_x - pad_x; tap_x < taps_x; tap_x++, at += dilation_x) {
                if ((uint)at >= (uint)width) continue;
                const FLOATS value = LOAD_LANES(float, LANES, __global, from + at * x_pixel);
                if (has_weights) part += value * LOAD_LANES(float, LANES, __global, weights + (tap_y * taps_x + tap_x) * channels + channel);
                else if (is_max) part = (part > value) | (part != part) ? part : value;
                else part += value;
            }
            total = is_max ? part : total + part;
        }
        __global float *to = START_OF(float, result_buffer) + (pixel * pitch + channel);
        if (channel + LANES <= channels) STORE_LANES(float, LANES, __global, to, total);
        else {
            float each[LANES];
            STORE_LANES(float, LANES, __private, each, total);
            ONE_BY_ONE for (int lane = 0; lane < channels - channel; lane++) to[lane] = each[lane];
        }
        if ((channel += LANES) < channels) continue;
        channel = 0, pixel++;
        if (++col < out_width) continue;
        col = 0;
        if (++line == out_height) line = 0, picture++;
    }
}
