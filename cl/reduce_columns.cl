// Reduces LANES neighbouring outputs at once, for terms that are not contiguous along the reduction.
// TEAM work-items share the steps of one item.
#define GROUP_ITEMS (GROUP_SIZE / TEAM)
#define BLOCK (256 * TEAM)  // long sums go in blocks, which bounds their rounding error

KERNEL(GROUP_SIZE) void reduce_columns(PARAMETERS) {
#if TEAM > 1
    __local VECTOR shares[GROUP_SIZE];
#endif
    const int member = get_local_id(0) / GROUP_ITEMS;
    for (int turn = 0; turn < items_per_team; turn++) {
        const int item = (get_group_id(0) * GROUP_ITEMS + get_local_id(0) % GROUP_ITEMS) * items_per_team + turn;
        const int row = (uint)item / (uint)row_items, col = (item - row * row_items) * LANES;
        const int end = item < items ? steps : 0;
        VECTOR total = neutral(0);
        for (int block = 0; block < end; block += BLOCK) {
            VECTOR part = neutral(0);
            const int block_end = LEAST(block + BLOCK, end);
            for (int step = block + member; step < block_end; step += TEAM)
                part = combine_vectors(0, part, term(ARGUMENTS, row, col, step));
            total = combine_vectors(0, total, part);
        }
#if TEAM > 1
        shares[get_local_id(0)] = total;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (member == 0)
            for (int other = 1; other < TEAM; other++)
                total = combine_vectors(0, total, shares[get_local_id(0) + other * GROUP_ITEMS]);
#endif
        if (member == 0 && item < items) epilogue(ARGUMENTS, row, col, total);
    }
}
