// Writes the windows of `rows` pixels as the rows of a matrix, [row, batch, depth], four elements an item.
KERNEL(im2col) {
    UNPACK_ARGUMENTS();
    const uint quads = depth / 4;
    const uint first = GLOBAL_ID * span, end = LEAST(first + span, rows * batches * quads);
    const Depth step = depth_at(ARGUMENTS, 4);
    for (uint item = first; item < end;) {
        const uint patch = item / quads, patch_end = LEAST((patch + 1) * quads, end);
        const RowOfA row = row_of_a(ARGUMENTS, patch % batches, patch / batches);
        Depth position = depth_at(ARGUMENTS, (item - patch * quads) * 4);
        for (; item < patch_end; item++, position = advance(ARGUMENTS, position, step))
            STORE_PATCHES(item * 4, FETCH_A(row, position));
    }
}
