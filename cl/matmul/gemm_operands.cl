// The operands of every product kernel: `batches` products of A [rows, depth] and B [depth, cols].
//
// A is a matrix or, with GATHER, the windows of an image, its depth running over (tap, channel).
// `depth` is a multiple of four. B is packed in panels of PANEL columns, [panel, packed_depth, PANEL],
// and is finite beyond `depth` and `cols`. A convolution's groups are its batches.

// Vectors, since Mesa's compilers keep structs in scratch memory.
typedef int4 RowOfA;  // x and y of its first pixel, and that element's address
typedef int2 Depth;   // a position along the depth
#define ROW_START(row) (row).z
#define TAP(position) (position).x
#define CHANNEL(position) (position).y

INLINE RowOfA row_of_a(PARAMETERS, int batch, int row) {
    // Rows past the end repeat the last one; their results are dropped.
    const uint index = LEAST(row, rows - 1);
    const int start = a_offset + batch * a_batch_stride;
#if GATHER
    const uint pixel = first_row + index, line = pixel / out_width, image = line / out_height;
    const int y = (line - image * out_height) * stride_y - pad_top, x = (pixel - line * out_width) * stride_x - pad_left;
    return (RowOfA)(x, y, start + image * image_stride + y * y_stride + x * x_stride, 0);
#else
    return (RowOfA)(0, 0, start + index * a_row_stride, 0);
#endif
}

INLINE Depth depth_at(PARAMETERS, uint index) {
#if GATHER
    return (Depth)(index / channels, index % channels);
#else
    return (Depth)(0, index);
#endif
}

// Adds two positions without dividing.
INLINE Depth advance(PARAMETERS, Depth from, Depth by) {
    const int tap = TAP(from) + TAP(by), channel = CHANNEL(from) + CHANNEL(by);
#if GATHER
    const int wraps = channel >= channels;
    return (Depth)(tap + wraps, wraps ? channel - channels : channel);
#else
    return (Depth)(tap, channel);
#endif
}

#if GATHER
// Dividing through a reciprocal, 2^31 / window_width rounded up, lets all window sizes share a kernel.
#define TAP_LINE(position) ((int)HIGH_PRODUCT(2 * TAP(position), window_reciprocal))
#define TAP_IN_LINE(position) (TAP(position) - TAP_LINE(position) * window_width)
#define TAP_Y(position) (TAP_LINE(position) * dilation_y)
#define TAP_X(position) (TAP_IN_LINE(position) * dilation_x)
#define A_EXISTS(row, position) \
    ((TAP(position) < taps) & ((uint)((row).y + TAP_Y(position)) < (uint)height) & \
     ((uint)((row).x + TAP_X(position)) < (uint)width))
#define A_ADDRESS(row, position) \
    (ROW_START(row) + (TAP_Y(position) * y_stride + TAP_X(position) * x_stride + CHANNEL(position)))
#else
#define A_EXISTS(row, position) (CHANNEL(position) < depth)
#define A_ADDRESS(row, position) (ROW_START(row) + CHANNEL(position))
#endif
#define FETCH_A(row, position) (A_EXISTS(row, position) ? LOAD_A(A_ADDRESS(row, position)) : 0.0f)

// The address of B's first row at `col`; each further row lies PANEL later.
#define COLUMN_OF_B(batch, col) \
    ((batch) * b_batch_stride + (int)((uint)(col) / PANEL) * packed_depth * PANEL + (int)((uint)(col) % PANEL))

#define IN_OUTPUT(batch, row, col) ARGUMENTS, first_row + (batch) * batch_rows + (row), (batch) * batch_cols + (col)
#define EPILOGUE(batch, row, col, sums) epilogue(IN_OUTPUT(batch, row, col), sums)
// The expression alone, for any row and column of a tile. Having no branch, its loads all travel at once.
#define ELEMENT(batch, row, col, sums) element(IN_OUTPUT(batch, LEAST(row, rows - 1), (col) < cols ? (col) : 0), sums)
