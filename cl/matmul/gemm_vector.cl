// The product for one row, or very few. A group takes TILE_COLS columns of a row, and its work-items
// share the depth, because reading B once and in parallel is all that counts.
#define QUADS (TILE_COLS / 4)
#define SLICES (GROUP_SIZE / QUADS)

typedef struct { float4 shares[GROUP_SIZE]; } Shared;

KERNEL(gemm_vector) {
    UNPACK_ARGUMENTS();
    LOCAL_MEMORY(shared);
    __local float4 *shares = shared->shares;
    const uint across = (cols + TILE_COLS - 1) / TILE_COLS;
    const uint row = GROUP_ID % rows, tile = GROUP_ID / rows, batch = tile / across;
    const int me = LOCAL_ID, slice = me / QUADS, col = tile % across * TILE_COLS + me % QUADS * 4;

    const RowOfA a_row = row_of_a(ARGUMENTS, batch, row);
    const Depth step = depth_at(ARGUMENTS, 4 * SLICES);
    Depth position = depth_at(ARGUMENTS, 4 * slice);
    const int column = COLUMN_OF_B(batch, col);
    AWAIT_INPUTS();
    float4 sums = 0.0f;
    for (int k = 4 * slice; k < depth; k += 4 * SLICES, position = advance(ARGUMENTS, position, step)) {
        const float4 a = FETCH_A(a_row, position);
        const int b_at = column + k * PANEL;
        sums += a.x * LOAD_B(b_at) + a.y * LOAD_B(b_at + PANEL) + a.z * LOAD_B(b_at + 2 * PANEL) +
                a.w * LOAD_B(b_at + 3 * PANEL);
    }
    shares[me] = sums;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice == 0 && col < cols) {
        for (int other = 1; other < SLICES; other++) sums += shares[me + other * QUADS];
        EPILOGUE(batch, row, col, sums);
    }
}
