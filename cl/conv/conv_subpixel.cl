// Puts the sums of a doubled picture's convolution in their places. An item is LANES filters of a pixel.
#define VECTOR WITH_LANES(float, LANES)

INLINE VECTOR convolve_plainly(PARAMETERS, int row, int col) {
    const int line = row / (2 * width), image = line / (2 * height);
    VECTOR total = 0.0f;
    NO_UNROLL for (int tap = 0; tap < 9; tap++) {
        const int y = line % (2 * height) + tap / 3 - 1, x = row % (2 * width) + tap % 3 - 1;
        if ((uint)y >= 2 * height || (uint)x >= 2 * width) continue;
        const int pixel = x_offset + image * image_stride + y / 2 * y_stride + x / 2 * x_stride;
        VECTOR part = 0.0f;
        NO_UNROLL for (int at = 0; at < channels; at++) part += LOAD_X(pixel + at) * weights_at(ARGUMENTS, tap * channels + at, col);
        total += part;
    }
    return total;
}

KERNEL(conv_subpixel) {
    UNPACK_ARGUMENTS();
    AWAIT_INPUTS();
    const int end = LEAST(((int)GLOBAL_ID + 1) * span, items);
    int item = GLOBAL_ID * span, row = (uint)item / (uint)row_items, col = (item - row * row_items) * LANES;
    NO_UNROLL for (; item < end; item++, col += LANES) {
        if (col == row_items * LANES) row++, col = 0;
        VECTOR sums = sums_at(ARGUMENTS, row, col);
        if (!(SUM_OF_LANES(sums) * 0.0f == 0.0f)) sums = convolve_plainly(ARGUMENTS, row, col);
        epilogue(ARGUMENTS, row, col, sums);
    }
}
