// Rounds the rows of A to bytes, [row, level], with a step for each 32 levels, [block, row]. A work-item takes a block.
KERNEL(round_rows) {
    UNPACK_ARGUMENTS();
    const uint blocks = (depth + 31) / 32, item = GLOBAL_ID, row = item / blocks, block = item - row * blocks;
    if (row >= rows) return;
    const RowOfA a_row = row_of_a(ARGUMENTS, 0, row);
    float4 levels[8];
    float largest = 0.0f;
    UNROLL for (int quad = 0; quad < 8; quad++) {
        levels[quad] = FETCH_A(a_row, depth_at(ARGUMENTS, 32 * block + 4 * quad));
        largest = largest_magnitude(levels[quad], largest);
    }
    const float step = rounding_step(largest);
    STEPS_POINTER[block * rows + row] = step;
    UNROLL for (int at = 0; at < 4; at++)
        ((__global int2 *)BYTES_POINTER)[4 * item + at] = rounded_levels(levels[2 * at], levels[2 * at + 1], step);
}
