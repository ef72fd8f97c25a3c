// Runs a stretch of launches as the stages of one. A tile is what a work-group of such a launch would do.
// Neighbouring stages that do not touch each other's memory form a phase, and a tile waits until every tile
// of the phases before it is done. OpenCL does not promise that all groups run at once, so no group ever
// waits for one that has not started, and every wait is bounded.
//
// A stage has STRIDE words in the table: its body, its work-items, whether it starts a phase, then its
// memories and scalars. A word is a pair: a constant, or one more than the place of a number that changes
// from run to run.
#define ARRIVED (counters + 32)  // apart from DONE, which is polled
#define MEMBERS (counters + 33)
#define LEFT (counters + 34)
#define CLAIMED(share) (counters + 64 + 32 * (share))  // on CPUs; a cache line each
#define CLOSED (1 << 30)
#define ROLL_CALL 64  // polls, for which the first group waits for the others
#define RESOLVED(word) ((word).y ? numbers[(word).y - 1] : (word).x)

KERNEL(chain) {
    UNPACK_ARGUMENTS();
    volatile __global int *counters = COUNTER_POINTER;
    __global const int2 *table = (__global const int2 *)TABLE_POINTER;
    Stage stage = {.done = counters, .failure = FLAGS_POINTER, .code = STALLED, .before = 0};
#if DEVICE_IS_CPU
    // A core takes its own share of a stage's tiles first, and so reads mostly what it wrote in the stage before.
    // Then it claims what is left of the other shares, so one core alone can finish.
    const ulong memories[] = {MEMORIES};
    const int numbers[] = {NUMBERS}, shares = GROUP_COUNT;
    int words[STRIDE];
    stage.memories = memories, stage.words = words;
    for (int index = 0, first = 0; index < stages; index++, table += STRIDE) {
        const int end = first + RESOLVED(table[1]);
        if (table[2].x) stage.before = first;
        if (*stage.done < end) {
            for (int at = 0; at < STRIDE; at++) words[at] = RESOLVED(table[at]);
            await_stages(stage, false);
            int taken = 0;
            for (int turn = 0, share = GROUP_ID; turn < shares; turn++, share = share + 1 < shares ? share + 1 : 0) {
                const int share_start = first + (long)(end - first) * share / shares;
                const int share_end = first + (long)(end - first) * (share + 1) / shares;
                for (int seen, tile; seen = *CLAIMED(share), (tile = MOST(seen, share_start)) < share_end;) {
                    if (atomic_cmpxchg(CLAIMED(share), seen, tile + 1) != seen) continue;
                    stage.tile = tile - first, taken++;
                    if (stage.tile == 0) STAMP_POINTER[index] = device_clock();
                    RUN_BODY(words[0], stage, 0)
                }
            }
            if (taken) atomic_add(stage.done, taken);
        }
        first = end;
    }
#else
    // The groups that answer a roll call share each stage's tiles in turn. Later ones leave at once.
    __local union { SHARED_MEMBERS } shared;
    __local ulong memories[MEMORY_COUNT];
    __local int numbers[NUMBER_COUNT], words[3][STRIDE], roster[2];
    const int me = LOCAL_ID;
    int2 next = table[LEAST(me, STRIDE - 1)];
    if (me == 32) {
        const ulong own_memories[] = {MEMORIES};
        const int own_numbers[] = {NUMBERS};
        UNROLL for (int at = 0; at < MEMORY_COUNT; at++) memories[at] = own_memories[at];
        UNROLL for (int at = 0; at < NUMBER_COUNT; at++) numbers[at] = own_numbers[at];
    }
    if (me == 0) {
        const int member = atomic_inc(ARRIVED);
        if (member == 0) {
            for (int poll = 0; poll < ROLL_CALL && *ARRIVED < GROUP_COUNT; poll++) {}
            atomic_xchg(MEMBERS, atomic_or(ARRIVED, CLOSED));
        }
        int members = 0;
        for (int poll = 0; member < CLOSED && poll < PATIENCE && !(members = *MEMBERS); poll++) {}
        require(members || member >= CLOSED, stage.failure, STALLED);
        roster[0] = member, roster[1] = members;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    // With all present, their own numbers put neighbouring tiles on different compute units.
    const int members = roster[1], member = members == GROUP_COUNT ? GROUP_ID : roster[0];
    stage.memories = memories;
    if (me < STRIDE) words[0][me] = RESOLVED(next);
    next = table[LEAST(1, stages - 1) * STRIDE + LEAST(me, STRIDE - 1)];
    barrier(CLK_LOCAL_MEM_FENCE);
    // Tiles are dealt round the roster, so the next stage goes to groups that have had time to prepare.
    for (int index = 0, first = 0, tile = member; index < stages && members; index++) {
        // The next stage's words are in place before this one's last barrier, so nobody waits for an announcement.
        if (me < STRIDE) words[(index + 1) % 3][me] = RESOLVED(next);
        next = table[LEAST(index + 2, stages - 1) * STRIDE + LEAST(me, STRIDE - 1)];
        stage.words = words[index % 3];
        const int end = first + (uint)stage.words[1] / GROUP_SIZE;
        if (stage.words[2]) stage.before = first;
        int taken = 0;
        do {
            if (tile >= end) { barrier(CLK_LOCAL_MEM_FENCE); break; }
            stage.tile = tile - first, stage.is_ready = taken++;
            stage.stamp = tile == first ? STAMP_POINTER + index : 0;
            RUN_BODY(stage.words[0], stage, &shared)
            barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        } while ((tile += members) < end);
        if (me == GROUP_SIZE - 1 && taken) announce_tiles(stage, taken);
        first = end;
    }
#endif
    if (LOCAL_ID == GROUP_SIZE - 1) {
        GLOBAL_FENCE();
        if (atomic_inc(LEFT) == GROUP_COUNT - 1) {
            *stage.done = *ARRIVED = *MEMBERS = *LEFT = 0;
#if DEVICE_IS_CPU
            for (int share = 0; share < shares; share++) *CLAIMED(share) = 0;
#endif
            STAMP_POINTER[stages] = device_clock();
        }
    }
}
