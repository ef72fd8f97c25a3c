// The product of bytes for GPUs, summed in int. A work-item holds ITEM_ROWS x 4 sums, and SLICES teams
// in a group divide the depth, so that small products fill the device too.
// LOAD_A has A's zero point taken off. B's zero points fill its panels from `depth` on.
// With DOT_PRODUCT, an instruction multiplies words of four signed bytes. B is then packed as such, with its
// zero points off. A keeps its own, so padding holds it, and each column's total makes up for it.
#define TEAM (GROUP_SIZE / SLICES)
#define WORDS_OF_B(at) as_int4(*(__global const float4 *)(B_POINTER + (at)))

FOUR_WAVES KERNEL(gemm_integer) {
    UNPACK_ARGUMENTS();
    const uint across = (cols + 3) / 4, down = (rows + ITEM_ROWS - 1) / ITEM_ROWS;
    const uint me = LOCAL_ID, slice = me / TEAM, wanted = GROUP_ID * TEAM + me % TEAM;
    // Spare work-items repeat the last tile, because they must reach the barriers.
    const uint tile = LEAST(wanted, batches * down * across - 1), band = tile / across, batch = band / down;
    const int top = (band - batch * down) * ITEM_ROWS, left = (tile - band * across) * 4;

    RowOfA a_rows[ITEM_ROWS];
    int4 sums[ITEM_ROWS];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) a_rows[i] = row_of_a(ARGUMENTS, batch, top + i), sums[i] = 0;
    const Depth step = depth_at(ARGUMENTS, 4 * SLICES);
    Depth position = depth_at(ARGUMENTS, 4 * slice);
    const int column = COLUMN_OF_B(batch, left);
#if DOT_PRODUCT
    const int zero = A_ZERO - A_SHIFT, padding = (zero & 255) * 0x01010101u;
    const int4 excess = zero * WORDS_OF_B(totals_at + batch * ((cols + PANEL - 1) / PANEL * PANEL) + left);
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) sums[i] = slice ? 0 : -excess;
    for (int k = 4 * slice; k < depth; k += 4 * SLICES, position = advance(ARGUMENTS, position, step)) {
        const int4 b = WORDS_OF_B(column + k / 4 * PANEL);
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
            __global const int *word = (__global const int *)(A_POINTER + A_ADDRESS(a_rows[i], position));
            const int a = A_EXISTS(a_rows[i], position) ? *word ^ (int)(A_SHIFT * 0x01010101u) : padding;
            sums[i] = add_dots(a, b, sums[i]);
        }
    }
#else
    const int4 zero = LOAD_B(column + depth * PANEL);
    for (int k = 4 * slice; k < depth; k += 4 * SLICES, position = advance(ARGUMENTS, position, step)) {
        int4 b[4];
        UNROLL for (int j = 0; j < 4; j++) b[j] = LOAD_B(column + (k + j) * PANEL) - zero;
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
            const int4 a = A_EXISTS(a_rows[i], position) ? LOAD_A(A_ADDRESS(a_rows[i], position)) : (int4)0;
            sums[i] += a.x * b[0] + a.y * b[1] + a.z * b[2] + a.w * b[3];
        }
    }
#endif

#if SLICES > 1
    __local int4 shares[ITEM_ROWS][GROUP_SIZE];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) shares[i][me] = sums[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice > 0) return;
    NO_UNROLL for (int team = 1; team < SLICES; team++)
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) sums[i] += shares[i][me + team * TEAM];
#endif
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        if (wanted == tile && top + i < rows) EPILOGUE(batch, top + i, left, sums[i]);
}
