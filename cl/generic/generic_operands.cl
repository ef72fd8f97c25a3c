// The operands of a generic product or convolution. A's rows are pixels, whose channels are neighbouring floats.
// B is read as the model stores it: by any strides, as floats, halves, or codes of `bits` bits.
// With `is_integer`, A holds whole numbers, and sums of up to EXACT_TERMS are added to C as integers.
#define A_START START_OF(const float, a_buffer)
#define CODE_VALUES START_OF(const float, values_buffer)  // 256 of them, and then EXACT_TERMS zeros
#define ZEROS (CODE_VALUES + 256)

typedef int3 Batch;  // the offsets of A, B and C

INLINE Batch batch_at(const int *numbers, int index) {
    const int inner = index % inner_batches, middle = index / inner_batches % middle_batches;
    const int outer = index / inner_batches / middle_batches;
    return (int3)(a_offset, b_offset, c_offset) + inner * (int3)(a_inner, b_inner, c_inner) +
           middle * (int3)(a_middle, b_middle, c_middle) + outer * (int3)(a_outer, b_outer, c_outer);
}

// The offset of its picture, and the top and left of its window.
INLINE int3 window_of(const int *numbers, int row) {
    const int line = (uint)row / (uint)out_width, picture = (uint)line / (uint)out_height;
    return (int3)(picture * a_picture, (line - picture * out_height) * stride_y - pad_y, (row - line * out_width) * stride_x - pad_x);
}

INLINE __global const float *pixel_at(const Buffer *buffers, const int *numbers, int3 window, int tap_y, int tap_x, int offset) {
    const int y = window.y + tap_y * dilation_y, x = window.z + tap_x * dilation_x;
    return (uint)y < (uint)height && (uint)x < (uint)width ? A_START + (offset + window.x + y * a_line + x * a_pixel) : ZEROS;
}

INLINE float weight_at(const Buffer *buffers, const int *numbers, int at, int col, int channel) {
    if (bits == 32) return START_OF(const float, b_buffer)[at];
    if (bits == 16) return vload_half(0, START_OF(const half, b_buffer) + at);
    const int per_byte = bits == 8 ? 0 : bits == 4 ? 1 : 2, block = (uint)channel / (uint)block_size;
    const int code = START_OF(const uchar, b_buffer)[at >> per_byte] >> (at * (uint)bits & 7) & (1 << bits) - 1;
    const float zero = START_OF(const float, zeros_buffer)[col * zero_col + block * zero_block];
    return (CODE_VALUES[code] - zero) * START_OF(const float, scales_buffer)[col * scale_col + block];
}
