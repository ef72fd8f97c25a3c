// Reduces each row in STAGES passes, TEAM work-items to a row. It then finishes either every element
// from the statistics (softmax, layer norm) or, with ONE_RESULT, the row's one result.
#define BLOCK (256 * TEAM * TERM_LANES)  // long sums go in blocks, which bounds their rounding error

typedef struct { SCALAR shares[GROUP_SIZE]; } Shared;

KERNEL(GROUP_SIZE) void reduce_rows(PARAMETERS) {
#if TEAM > 1
    LOCAL_MEMORY(shared);
    __local SCALAR *team_shares = shared->shares + get_local_id(0) / TEAM * TEAM;
#endif
    AWAIT_INPUTS();
    const int member = get_local_id(0) % TEAM;
    for (int turn = 0; turn < rows_per_team; turn++) {
        const int row = get_global_id(0) / TEAM * rows_per_team + turn;
        const int end = row < rows ? length : 0;  // idle teams must still reach the barriers
        SCALAR statistics[STAGES];
        UNROLL for (int stage = 0; stage < STAGES; stage++) {
            VECTOR total = neutral(stage);
            for (int block = 0; block < end; block += BLOCK) {
                VECTOR part = neutral(stage);
                const int block_end = LEAST(block + BLOCK, end);
                for (int col = block + member * TERM_LANES; col < block_end; col += TEAM * TERM_LANES) {
                    VECTOR next = term(ARGUMENTS, stage, row, col, statistics);
#if RAGGED
                    next = LANE_NUMBERS < length - col ? next : (VECTOR)neutral(stage);
#endif
                    part = combine_vectors(stage, part, next);
                }
                total = combine_vectors(stage, total, part);
            }
            SCALAR result = combine_lanes(stage, total);
#if TEAM > 1
            team_shares[member] = result;
            barrier(CLK_LOCAL_MEM_FENCE);
            if (member < FAN_IN) {
                UNROLL for (int other = FAN_IN; other < TEAM; other += FAN_IN)
                    result = combine(stage, result, team_shares[member + other]);
                team_shares[member] = result;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            result = team_shares[0];
            UNROLL for (int other = 1; other < FAN_IN; other++) result = combine(stage, result, team_shares[other]);
            barrier(CLK_LOCAL_MEM_FENCE);
#endif
            statistics[stage] = result;
        }
#if ONE_RESULT
        if (member == 0 && row < rows) epilogue(ARGUMENTS, row, 0, statistics[0]);
#else
        for (int col = member * TERM_LANES; col < end; col += TEAM * TERM_LANES) epilogue(ARGUMENTS, row, col, statistics);
#endif
    }
}
