// Adds the partial sums [split, batch, row, col] of a product in a fixed order, and finishes it.
KERNEL(gemm_join) {
    UNPACK_ARGUMENTS();
    const uint quads = (cols + 3) / 4, items = batches * rows * quads, item = GLOBAL_ID;
    if (item >= items) return;
    float4 sums = 0.0f;
    for (int split = 0; split < splits; split++) sums += LOAD_PARTIAL((split * items + item) * 4);
    const uint line = item / quads, batch = line / rows;
    EPILOGUE(batch, line - batch * rows, (item - line * quads) * 4, sums);
}
