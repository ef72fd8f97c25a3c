// The product with no local memory and no barriers, for Mali, Adreno and very small devices.
// A work-item holds ITEM_ROWS x ITEM_COLS sums.
#define QUADS (ITEM_COLS / 4)

KERNEL(gemm_register) {
    UNPACK_ARGUMENTS();
    const uint across = (cols + ITEM_COLS - 1) / ITEM_COLS, down = (rows + ITEM_ROWS - 1) / ITEM_ROWS;
    const uint item = GLOBAL_ID, band = item / across, batch = band / down;
    AWAIT_INPUTS();
    if (batch >= batches) return;
    const int top = (band - batch * down) * ITEM_ROWS, left = (item - band * across) * ITEM_COLS;

    RowOfA a_rows[ITEM_ROWS];
    float4 sums[ITEM_ROWS][QUADS];
    UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
        a_rows[i] = row_of_a(ARGUMENTS, batch, top + i);
        UNROLL for (int j = 0; j < QUADS; j++) sums[i][j] = 0.0f;
    }
    const Depth step = depth_at(ARGUMENTS, 4);
    Depth position = depth_at(ARGUMENTS, 0);
    int b_at = COLUMN_OF_B(batch, left);
    DECLARE_EARLIER();
    for (int k = 0; k < depth; k += 4, b_at += 4 * PANEL, position = advance(ARGUMENTS, position, step)) {
        float4 a[ITEM_ROWS];
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) a[i] = FETCH_A(a_rows[i], position);
        UNROLL for (int j = 0; j < QUADS; j++) {
            const float4 b0 = LOAD_B(b_at + 4 * j), b1 = LOAD_B(b_at + 4 * j + PANEL);
            const float4 b2 = LOAD_B(b_at + 4 * j + 2 * PANEL), b3 = LOAD_B(b_at + 4 * j + 3 * PANEL);
            UNROLL for (int i = 0; i < ITEM_ROWS; i++)
                sums[i][j] = sums[i][j] + a[i].x * b0 + a[i].y * b1 + a[i].z * b2 + a[i].w * b3;
        }
        SET_ASIDE(k + 4, sums);
    }
    TAKE_BACK(sums);
    UNROLL for (int i = 0; i < ITEM_ROWS; i++)
        UNROLL for (int j = 0; j < QUADS; j++)
            if (top + i < rows && left + 4 * j < cols) EPILOGUE(batch, top + i, left + 4 * j, sums[i][j]);
}
