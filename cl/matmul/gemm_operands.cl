// The operands of every product kernel: `batches` products of A [rows, depth] and B [depth, cols].
//
// A is a matrix or, with GATHER, the windows of an image, its depth running over (tap, channel).
// `depth` is a multiple of four. B is packed in panels of PANEL columns, [panel, packed_depth, PANEL],
// and is finite beyond `depth` and `cols`. A convolution's groups are its batches.

typedef struct { int at, y, x; } RowOfA;    // the address of its first element, and of which pixel that is
typedef struct { int tap, channel; } Depth;  // a position along the depth

INLINE RowOfA row_of_a(PARAMETERS, int batch, int row) {
    // Rows past the end repeat the last one; their results are dropped.
    const uint index = LEAST(row, rows - 1);
    RowOfA result = {a_offset + batch * a_batch_stride, 0, 0};
#if GATHER
    const uint pixel = first_row + index, line = pixel / out_width, image = line / out_height;
    result.y = (line - image * out_height) * stride_y - pad_top;
    result.x = (pixel - line * out_width) * stride_x - pad_left;
    result.at += image * image_stride + result.y * y_stride + result.x * x_stride;
#else
    result.at += index * a_row_stride;
#endif
    return result;
}

INLINE Depth depth_at(PARAMETERS, uint index) {
#if GATHER
    const Depth result = {index / channels, index % channels};
#else
    const Depth result = {0, index};
#endif
    return result;
}

// Adds two positions without dividing.
INLINE Depth advance(PARAMETERS, Depth from, Depth by) {
    Depth result = {from.tap + by.tap, from.channel + by.channel};
#if GATHER
    if (result.channel >= channels) result.channel -= channels, result.tap++;
#endif
    return result;
}

#if GATHER
// Dividing through a reciprocal, 2^31 / window_width rounded up, lets all window sizes share a kernel.
#define TAP_LINE(position) ((int)HIGH_PRODUCT(2 * (position).tap, window_reciprocal))
#define TAP_IN_LINE(position) ((position).tap - TAP_LINE(position) * window_width)
#define TAP_Y(position) (TAP_LINE(position) * dilation_y)
#define TAP_X(position) (TAP_IN_LINE(position) * dilation_x)
#define A_EXISTS(row, position) \
    (((position).tap < taps) & ((uint)((row).y + TAP_Y(position)) < (uint)height) & \
     ((uint)((row).x + TAP_X(position)) < (uint)width))
#define A_ADDRESS(row, position) \
    ((row).at + (TAP_Y(position) * y_stride + TAP_X(position) * x_stride + (position).channel))
#else
#define A_EXISTS(row, position) ((position).channel < depth)
#define A_ADDRESS(row, position) ((row).at + (position).channel)
#endif
#define FETCH_A(row, position) (A_EXISTS(row, position) ? LOAD_A(A_ADDRESS(row, position)) : 0.0f)

// The address of B's first row at `col`; each further row lies PANEL later.
#define COLUMN_OF_B(batch, col) \
    ((batch) * b_batch_stride + (int)((uint)(col) / PANEL) * packed_depth * PANEL + (int)((uint)(col) % PANEL))

// Each addition to a long sum may round the same way. So with LONG_SUMS the sums move to memory every
// 1,024 levels and start again, and after the last level all come back.
#if LONG_SUMS
#define EACH_SUM UNROLL for (int i = 0; i < ITEM_ROWS; i++) UNROLL for (int j = 0; j < ITEM_COLS / 4; j++)
#define DECLARE_EARLIER() volatile float4 earlier[ITEM_ROWS][ITEM_COLS / 4]; EACH_SUM earlier[i][j] = 0.0f
#define SET_ASIDE(levels_done, sums) if ((levels_done) % 1024 == 0) EACH_SUM earlier[i][j] += sums[i][j], sums[i][j] = 0.0f
#define TAKE_BACK(sums) EACH_SUM sums[i][j] += earlier[i][j]
#else
#define DECLARE_EARLIER()
#define SET_ASIDE(levels_done, sums)
#define TAKE_BACK(sums)
#endif

#define IN_OUTPUT(batch, row, col) ARGUMENTS, first_row + (batch) * batch_rows + (row), (batch) * batch_cols + (col)
#define EPILOGUE(batch, row, col, sums) epilogue(IN_OUTPUT(batch, row, col), sums)
// The expression alone, for any row and column of a tile. Having no branch, its loads all travel at once.
#define ELEMENT(batch, row, col, sums) element(IN_OUTPUT(batch, LEAST(row, rows - 1), (col) < cols ? (col) : 0), sums)
