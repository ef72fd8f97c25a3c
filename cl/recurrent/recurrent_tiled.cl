// A recurrent layer for GPUs. A tile is UNITS units of every gate. A work-item holds CHUNK weights of one of
// its columns in registers, and keeps them from tick to tick if its group has only that tile.
//
// With TEAM, up to `groups` work-groups share a traversal, and meet after every tick. OpenCL does not promise that
// they run together, so the first to start counts those that have, and only these take part.
#define COLUMNS (GATES * UNITS)
#define CHUNK_DEPTH (SLICES * CHUNK)
#define ARRIVED (counters + 0)
#define MEMBERS (counters + 1)
#define MET (counters + 2)
#define LEFT (counters + 3)
#define PATIENCE (1 << 28)

#if TEAM
// Whether the counter reached `target`. They are compared by their difference, so they may wrap.
INLINE int reaches(volatile __global int *counter, uint target, int patience) {
    for (int spins = 0; (int)((uint)*counter - target) < 0; spins++)
        if (spins == patience) return 0;
    return 1;
}
#endif

KERNEL(recurrent_tiled) {
    UNPACK_ARGUMENTS();
    __local float4 vectors[ITEM_ROWS][CHUNK_DEPTH / 4];
    __local float shares[SLICES][ITEM_ROWS][COLUMNS];
#if ROUNDS_VECTOR
    __local int ends[2];
#endif
    const int first_traversal = GROUP_ID / groups, me = LOCAL_ID, tiles = (size + UNITS - 1) / UNITS;
    const int column = me % COLUMNS, slice = me / COLUMNS, my_row = me / UNITS;
#if TEAM
    __local int team[2];
    volatile __global int *counters = COUNTER_POINTER + first_traversal * 32;
    if (me == 0) {
        team[0] = atomic_inc(ARRIVED);
        if (team[0] == 0) {
            // About as long as an earlier traversal takes to make room.
            reaches(ARRIVED, groups, 64 + 16 * LEAST(end_tick - first_tick, 1 << 16));
            atomic_xchg(MEMBERS, *ARRIVED);
        }
        if (!reaches(MEMBERS, 1, PATIENCE)) REPORT_STALL;
        team[1] = *MEMBERS;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int member = team[0], members = team[1];
    int patience = PATIENCE;
#else
    const int member = 0, members = 1;
#endif

    float4 weights[CHUNK / 4];
    int held = -1;
    for (int tick = first_tick; tick < (member < members ? end_tick : 0); tick++) {
#if ROUNDS_VECTOR
        float2 range = 0.0f;
        for (int at = me; tick > 0 && at < batch * size; at += GROUP_SIZE) {
            const float x = LOAD_STATE(VECTOR_OF(first_traversal, at / size, tick) + at % size);
            range = (float2)(LEAST(x, range.x), MOST(x, range.y));
        }
        // Neither end is on the other side of zero, so their bits are in the order of their sizes.
        if (me == 0) ends[0] = ends[1] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        atomic_max(ends, as_int(fabs(range.x))), atomic_max(ends + 1, as_int(fabs(range.y)));
        barrier(CLK_LOCAL_MEM_FENCE);
        const Steps grid = steps_of(-as_float(ends[0]), as_float(ends[1]));
#define LOAD_VECTOR_AT(at) rounded(LOAD_STATE(at), grid)
#else
#define LOAD_VECTOR_AT(at) LOAD_STATE(at)
#endif
        for (int task = member; task < BLOCKS * tiles; task += members) {
            const int tile = ROUNDS_VECTOR ? task % tiles : task, traversal = first_traversal + (ROUNDS_VECTOR ? task / tiles * directions : 0);
            const Moment now = moment_of(ARGUMENTS, traversal, tick);
            const int unit = tile * UNITS + me % UNITS, has_unit = my_row < ITEM_ROWS && unit < size;
            float operands[OPERANDS], sums[ITEM_ROWS];
            if (has_unit && tick == 0) set_state(ARGUMENTS, traversal, my_row, unit);
            if (has_unit && tick > 0) gather_operands(ARGUMENTS, traversal, tick, now, my_row, unit, operands);
            UNROLL for (int row = 0; row < ITEM_ROWS; row++) sums[row] = 0.0f;
            for (int first = 0; first < (tick > 0 ? size : 0); first += CHUNK_DEPTH) {
                const int wanted = (PHASE(now) * tiles + tile) * packed_depth + first;
                if (held != wanted) {
                    __global const float *from = WEIGHTS_OF(now, column / UNITS, tile, UNITS) + column % UNITS;
                    UNROLL for (int at = 0; at < CHUNK / 4; at++) {
                        const int level = (first + 4 * (at * SLICES + slice)) * UNITS;
                        weights[at] = (float4)(from[level], from[level + UNITS], from[level + 2 * UNITS], from[level + 3 * UNITS]);
                    }
                    held = wanted;
                }
                UNROLL for (int turn = 0; turn < (ITEM_ROWS * CHUNK_DEPTH + GROUP_SIZE - 1) / GROUP_SIZE; turn++) {
                    const int at = turn * GROUP_SIZE + me, row = at / CHUNK_DEPTH, level = first + at % CHUNK_DEPTH;
                    if (row < ITEM_ROWS)
                        ((__local float *)vectors)[at] = level < size ? LOAD_VECTOR_AT(STATE(traversal, row, tick & 1) + level) : 0.0f;
                }
                barrier(CLK_LOCAL_MEM_FENCE);
                UNROLL for (int row = 0; row < ITEM_ROWS; row++) {
                    float4 parts = 0.0f;
                    UNROLL for (int at = 0; at < CHUNK / 4; at++) parts += vectors[row][at * SLICES + slice] * weights[at];
                    sums[row] += (parts.x + parts.y) + (parts.z + parts.w);
                }
                barrier(CLK_LOCAL_MEM_FENCE);
            }
            UNROLL for (int row = 0; row < ITEM_ROWS; row++) shares[slice][row][column] = sums[row];
            barrier(CLK_LOCAL_MEM_FENCE);
            if (has_unit && tick > 0) {
                UNROLL for (int gate = 0; gate < GATES; gate++) {
                    operands[gate] = 0.0f;
                    UNROLL for (int other = 0; other < SLICES; other++)
                        operands[gate] += shares[other][my_row][gate * UNITS + me % UNITS];
                }
                advance_unit(ARGUMENTS, traversal, tick, now, my_row, unit, operands);
            }
            barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        }
#if TEAM
        if (me == 0) {
            GLOBAL_FENCE();
            atomic_inc(MET);
            if (!reaches(MET, (uint)(tick - first_tick + 1) * members, patience)) REPORT_STALL, patience = 0;
            GLOBAL_FENCE();
        }
        barrier(CLK_GLOBAL_MEM_FENCE);
#endif
    }
#if TEAM
    if (me == 0 && atomic_inc(LEFT) == groups - 1) *ARRIVED = *MEMBERS = *MET = *LEFT = 0;
#endif
}
