// Reduces LANES neighbouring outputs at once, for terms that are not contiguous along the reduction.
// TEAM work-items share the steps of one item.
#define GROUP_ITEMS (GROUP_SIZE / TEAM)
#if DEVICE_IS_CPU
#define STEPS_AT_ONCE 1
#else
#define STEPS_AT_ONCE 4
#endif
#define FAN_IN LEAST(TEAM, 8)
#define BLOCK (256 * TEAM)  // long sums go in blocks, which bounds their rounding error

typedef struct { VECTOR shares[GROUP_SIZE]; } Shared;

KERNEL(reduce_columns) {
    UNPACK_ARGUMENTS();
#if TEAM > 1
    LOCAL_MEMORY(shared);
    __local VECTOR *shares = shared->shares;
#endif
    AWAIT_INPUTS();
    const int member = LOCAL_ID / GROUP_ITEMS;
    for (int turn = 0; turn < items_per_team; turn++) {
        const int item = (GROUP_ID * GROUP_ITEMS + LOCAL_ID % GROUP_ITEMS) * items_per_team + turn;
        const int row = (uint)item / (uint)row_items, col = (item - row * row_items) * LANES;
        const int end = item < items ? steps : 0;
        VECTOR total = neutral(0);
        for (int block = 0; block < end; block += BLOCK) {
            VECTOR part = neutral(0);
            const int block_end = LEAST(block + BLOCK, end);
            UNROLL_BY(STEPS_AT_ONCE) for (int step = block + member; step < block_end; step += TEAM)
                part = combine_vectors(0, part, term(ARGUMENTS, row, col, step));
            total = combine_vectors(0, total, part);
        }
#if TEAM > 1
        shares[LOCAL_ID] = total;
        barrier(CLK_LOCAL_MEM_FENCE);
#if TEAM > FAN_IN
        if (member < FAN_IN) {
            UNROLL for (int other = FAN_IN; other < TEAM; other += FAN_IN)
                total = combine_vectors(0, total, shares[LOCAL_ID + other * GROUP_ITEMS]);
            shares[LOCAL_ID] = total;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
        if (member == 0)
            UNROLL for (int other = 1; other < FAN_IN; other++)
                total = combine_vectors(0, total, shares[LOCAL_ID + other * GROUP_ITEMS]);
#endif
        if (member == 0 && item < items) epilogue(ARGUMENTS, row, col, total);
    }
}
