// Reduces each row in STAGES passes, TEAM work-items to a row. It then finishes either every element
// from the statistics (softmax, layer norm) or, with ONE_RESULT, the row's one result; or it stores
// [rows / plane_rows, RESULT_PLANES, plane_rows, repeats] of them.
// A short row takes TURNS unrolled turns, so that its loads travel together and are not repeated.
#define STRIDE (TEAM * TERM_LANES)
#define BLOCK (256 * STRIDE)     // long sums go in blocks, which bounds their rounding error
#define PARTS (TEAM / SHUFFLED)  // of a team, which meet in local memory
#define FAN_IN LEAST(PARTS, PARTS <= 64 ? 8 : 16)

typedef struct { SCALAR shares[GROUP_SIZE / SHUFFLED]; } Shared;

INLINE VECTOR term_in_row(PARAMETERS, int stage, int row, int col, const SCALAR *statistics) {
    const VECTOR next = term(ARGUMENTS, stage, row, col, statistics);
#if RAGGED
    return LANE_NUMBERS < length - col ? next : (VECTOR)neutral(stage);
#else
    return next;
#endif
}

KERNEL(reduce_rows) {
    UNPACK_ARGUMENTS();
    const int member = LOCAL_ID % TEAM;
#if PARTS > 1
    LOCAL_MEMORY(shared);
    __local SCALAR *team_shares = shared->shares + LOCAL_ID / TEAM * PARTS;
#endif
    AWAIT_INPUTS();
    for (int taken = 0; taken < (DEVICE_IS_CPU ? rows_per_team : 1); taken++) {
        const int wanted = GLOBAL_ID / TEAM * rows_per_team + taken, row = LEAST(wanted, rows - 1);
        const int end = wanted < rows ? length : 0;  // idle teams must still reach the barriers
#define COLUMN(turn) (member * TERM_LANES + (turn) * STRIDE)
#define SAFE_COLUMN(turn) (COLUMN(turn) < length ? COLUMN(turn) : 0)
        SCALAR statistics[STAGES];
        UNROLL for (int stage = 0; stage < STAGES; stage++) {
            VECTOR total = neutral(stage);
#if TURNS
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                const VECTOR next = term_in_row(ARGUMENTS, stage, row, SAFE_COLUMN(turn), statistics);
                if (COLUMN(turn) < length) total = combine_vectors(stage, total, next);
            }
#else
            for (int block = 0; block < end; block += BLOCK) {
                VECTOR part = neutral(stage);
                const int block_end = LEAST(block + BLOCK, end);
                for (int col = block + COLUMN(0); col < block_end; col += STRIDE)
                    part = combine_vectors(stage, part, term_in_row(ARGUMENTS, stage, row, col, statistics));
                total = combine_vectors(stage, total, part);
            }
#endif
            SCALAR result = combine_lanes(stage, total);
#if SHUFFLED > 1
            UNROLL for (int mask = SHUFFLED / 2; mask; mask /= 2) result = combine(stage, result, from_lane_xor(result, mask));
#endif
#if PARTS > 1
            if (member % SHUFFLED == 0) team_shares[member / SHUFFLED] = result;
            barrier(CLK_LOCAL_MEM_FENCE);
#if PARTS > FAN_IN
            if (member < FAN_IN) {
                result = team_shares[member];
                UNROLL for (int other = FAN_IN; other < PARTS; other += FAN_IN)
                    result = combine(stage, result, team_shares[member + other]);
                team_shares[member] = result;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
#endif
            result = team_shares[0];
            UNROLL for (int other = 1; other < FAN_IN; other++) result = combine(stage, result, team_shares[other]);
            barrier(CLK_LOCAL_MEM_FENCE);
#endif
            statistics[stage] = result;
        }
#if ONE_RESULT
        if (member == 0 && wanted < rows) epilogue(ARGUMENTS, row, 0, statistics[0]);
#elif defined(RESULT_PLANES)
        for (int at = member; at < RESULT_PLANES * repeats && wanted < rows; at += TEAM)
            epilogue(ARGUMENTS, (row / plane_rows * RESULT_PLANES + at / repeats) * plane_rows + row % plane_rows, at % repeats, statistics);
#elif TURNS
        RESULT results[TURNS];
        UNROLL for (int turn = 0; turn < TURNS; turn++) results[turn] = element(ARGUMENTS, row, SAFE_COLUMN(turn), statistics);
        UNROLL for (int turn = 0; turn < TURNS; turn++)
            if (COLUMN(turn) < end) store(ARGUMENTS, row, COLUMN(turn), results[turn]);
        int has_overflowed = 0;
        UNROLL for (int turn = 0; turn < TURNS; turn++) has_overflowed |= OVERFLOWS(SAFE_COLUMN(turn), results[turn]);
        REPORT_OVERFLOW(has_overflowed);
#else
        for (int col = COLUMN(0); col < end; col += STRIDE) epilogue(ARGUMENTS, row, col, statistics);
#endif
    }
}
