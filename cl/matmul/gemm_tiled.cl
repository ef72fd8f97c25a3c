// The product through local memory, for desktop GPUs. A group takes TILE_ROWS x TILE_COLS, and a
// work-item ITEM_ROWS x ITEM_COLS of that. Small products fill the device by dividing the depth:
// among SLICES teams within a group, and among `splits` groups, whose partial sums gemm_join adds.
#define ACROSS (TILE_COLS / ITEM_COLS)
#define DOWN (TILE_ROWS / ITEM_ROWS)
#define TEAM (ACROSS * DOWN)
#define QUADS (ITEM_COLS / 4)
#define A_PITCH (TILE_ROWS + 4)  // the spare quad spreads the transposing stores over the banks
#define A_QUADS (TILE_DEPTH / 4)
#define B_QUADS (TILE_COLS / 4)
#define A_LOADS (TILE_ROWS * A_QUADS / GROUP_SIZE)
#define B_LOADS (TILE_DEPTH * B_QUADS / GROUP_SIZE)
#define STAGE_QUADS (TILE_DEPTH * (A_PITCH + TILE_COLS) / 4)

FOUR_WAVES KERNEL(gemm_tiled) {
    UNPACK_ARGUMENTS();
    __local float4 tiles[MOST(STAGES * STAGE_QUADS, (SLICES - 1) * TILE_ROWS * B_QUADS)];
    const uint across = (cols + TILE_COLS - 1) / TILE_COLS, down = (rows + TILE_ROWS - 1) / TILE_ROWS;
    const uint band = GROUP_ID / across, product = band / down;
    const int left = (GROUP_ID - band * across) * TILE_COLS, top = (band - product * down) * TILE_ROWS;
    const int batch = product % batches, split = product / batches;
    const uint me = LOCAL_ID, slice = me / TEAM, my_col = me % ACROSS, my_row = me % TEAM / ACROSS;
    const int first = split * split_depth, end = LEAST(first + split_depth, depth);

    RowOfA a_rows[A_LOADS];
    UNROLL for (int i = 0; i < A_LOADS; i++)
        a_rows[i] = row_of_a(ARGUMENTS, batch, top + me / A_QUADS + i * (GROUP_SIZE / A_QUADS));
    const Depth step = depth_at(ARGUMENTS, TILE_DEPTH);
    Depth position = depth_at(ARGUMENTS, first + me % A_QUADS * 4);
    const int b_col = left + me % B_QUADS * 4;
    int b_at = COLUMN_OF_B(batch, b_col < cols ? b_col : 0) + (first + me / B_QUADS) * PANEL;

    float4 sums[ITEM_ROWS][QUADS], next_a[A_LOADS], next_b[B_LOADS];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        UNROLL for (int j = 0; j < QUADS; j++) sums[i][j] = 0.0f;
#define FETCH_TILES() \
    UNROLL for (int i = 0; i < A_LOADS; i++) next_a[i] = FETCH_A(a_rows[i], position); \
    UNROLL for (int i = 0; i < B_LOADS; i++) next_b[i] = LOAD_B(b_at + i * (GROUP_SIZE / B_QUADS) * PANEL); \
    position = advance(ARGUMENTS, position, step); \
    b_at += TILE_DEPTH * PANEL;
    FETCH_TILES()

    DECLARE_EARLIER();
    int stage = 0;
    for (int k = first; k < end; k += TILE_DEPTH, stage = STAGES - 1 - stage) {
        __local float4 *tile_a = tiles + stage * STAGE_QUADS, *tile_b = tile_a + TILE_DEPTH * A_PITCH / 4;
        UNROLL for (int i = 0; i < A_LOADS; i++) {
            __local float *to = (__local float *)tile_a + me % A_QUADS * 4 * A_PITCH + me / A_QUADS +
                                i * (GROUP_SIZE / A_QUADS);
            to[0] = next_a[i].x, to[A_PITCH] = next_a[i].y;
            to[2 * A_PITCH] = next_a[i].z, to[3 * A_PITCH] = next_a[i].w;
        }
        UNROLL for (int i = 0; i < B_LOADS; i++) tile_b[me + i * GROUP_SIZE] = next_b[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        // The next tiles travel while these are multiplied.
        if (k + TILE_DEPTH < end) { FETCH_TILES() }
        UNROLL_UNLESS_TIGHT for (int turn = 0; turn < TILE_DEPTH / SLICES; turn++) {
            const int level = slice * (TILE_DEPTH / SLICES) + turn;
            float4 b[QUADS];
            UNROLL for (int j = 0; j < QUADS; j++) b[j] = tile_b[level * B_QUADS + j * ACROSS + my_col];
            UNROLL for (int i = 0; i < ITEM_ROWS / 4; i++) {
                const float4 a = tile_a[level * (A_PITCH / 4) + i * DOWN + my_row];
                UNROLL for (int j = 0; j < QUADS; j++) {
                    sums[4 * i][j] += a.x * b[j], sums[4 * i + 1][j] += a.y * b[j];
                    sums[4 * i + 2][j] += a.z * b[j], sums[4 * i + 3][j] += a.w * b[j];
                }
            }
        }
        SET_ASIDE(k - first + TILE_DEPTH, sums);
#if STAGES == 1
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
    }
    TAKE_BACK(sums);

#if SLICES > 1
#define SHARE(team, i, j) tiles[(((team) - 1) * ITEM_ROWS * QUADS + (i) * QUADS + (j)) * TEAM + me % TEAM]
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        UNROLL for (int j = 0; j < QUADS; j++)
            if (slice > 0) SHARE(slice, i, j) = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL_UNLESS_TIGHT for (int team = 1; team < SLICES; team++)
        UNROLL for (int i = 0; i < ITEM_ROWS; i++)
            UNROLL for (int j = 0; j < QUADS; j++)
                if (slice == 0) sums[i][j] += SHARE(team, i, j);
#endif
    int has_overflowed = 0;
#define ROW(i) (top + (int)((i) / 4 * DOWN + my_row) * 4 + (i) % 4)
    UNROLL for (int j = 0; j < QUADS; j++) {
        const int col = left + (j * ACROSS + my_col) * 4;
        if (slice > 0 || col >= cols) continue;
#if SPLIT
        UNROLL for (int i = 0; i < ITEM_ROWS; i++)
            if (ROW(i) < rows) STORE_PARTIAL((product * rows + ROW(i)) * ((cols + 3) & ~3) + col, sums[i][j]);
#else
        RESULT results[ITEM_ROWS];
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) results[i] = ELEMENT(batch, ROW(i), col, sums[i][j]);
        UNROLL for (int i = 0; i < ITEM_ROWS; i++)
            if (ROW(i) < rows) store(IN_OUTPUT(batch, ROW(i), col), results[i]);
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) has_overflowed |= OVERFLOWS(batch * batch_cols + col, results[i]);
#endif
    }
#if !SPLIT
    REPORT_OVERFLOW(has_overflowed);
#endif
}
