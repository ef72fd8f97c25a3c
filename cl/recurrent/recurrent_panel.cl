// A recurrent layer for CPUs. A work-item holds ITEM_ROWS x GATES sums of 16 units in vector registers,
// each in PARTS so that additions need not wait for one another.
//
// With TEAM, `members` work-items share a traversal, so that each one's weights stay in its core's cache. A member
// claims its own share of a tick, then any that nobody has claimed, and waits only for shares that are under
// way. So one member alone finishes the work, if the others never start.
#define LINE 32  // counters in a cache line or two
#define CLAIMED(share) (counters + (share) * LINE)
#define DONE(share) (CLAIMED(share) + 1)
#define LEFT (counters + 2)
#define PATIENCE (1L << 36)
#if ROUNDS_VECTOR
#define VECTOR_SPACE __private
#else
#define VECTOR_SPACE __global
#endif

INLINE void compute_share(PARAMETERS, int traversal, int tick, int share, VECTOR_SPACE const float *vector, int pitch) {
    const int panels = (size + 15) / 16, first = share * panels / members, count = (share + 1) * panels / members - first;
    const Moment now = moment_of(ARGUMENTS, traversal, tick);
    for (int turn = 0; turn < count; turn++) {
        // Back and forth, so that the weights read last are found in the cache.
        const int panel = first + (tick & 1 ? turn : count - 1 - turn);
        if (tick == 0) {
            for (int row = 0; row < ITEM_ROWS; row++) set_state(ARGUMENTS, traversal, row, panel * 16);
            continue;
        }
        __global const float *weights[GATES];
        float16 sums[PARTS][ITEM_ROWS][GATES], kept[ITEM_ROWS][GATES];
        UNROLL for (int gate = 0; gate < GATES; gate++) {
            weights[gate] = WEIGHTS_OF(now, gate, panel, 16);
            UNROLL for (int at = 0; at < PARTS * ITEM_ROWS; at++) sums[at / ITEM_ROWS][at % ITEM_ROWS][gate] = 0.0f;
        }
#define ADD_LEVEL(level, into) \
    UNROLL for (int gate = 0; gate < GATES; gate++) { \
        const float16 weight = LOAD_FLOATS(16, __global, weights[gate] + (level) * 16); \
        UNROLL for (int row = 0; row < ITEM_ROWS; row++) sums[into][row][gate] += vector[row * pitch + (level)] * weight; \
    }
        long level = 0;
        NO_UNROLL for (; level + PARTS <= size; level += PARTS)
            UNROLL for (int at = 0; at < PARTS; at++) ADD_LEVEL(level + at, at)
        NO_UNROLL for (; level < size; level++) ADD_LEVEL(level, 0)
        UNROLL for (int row = 0; row < ITEM_ROWS; row++)
            UNROLL for (int gate = 0; gate < GATES; gate++) {
                kept[row][gate] = sums[0][row][gate];
                UNROLL for (int at = 1; at < PARTS; at++) kept[row][gate] += sums[at][row][gate];
            }
        NO_UNROLL for (int row = 0; row < LEAST(ITEM_ROWS, batch - FIRST_SAMPLE(now)); row++) {
            float16 operands[OPERANDS];
            gather_operands(ARGUMENTS, traversal, tick, now, row, panel * 16, operands);
            UNROLL for (int gate = 0; gate < GATES; gate++) operands[gate] = kept[row][gate];
            advance_unit(ARGUMENTS, traversal, tick, now, row, panel * 16, operands);
        }
    }
}

#if ROUNDS_VECTOR
INLINE void compute_rounded_share(PARAMETERS, int direction, int tick, int share) {
    float low = 0.0f, high = 0.0f, vectors[ITEM_ROWS][PITCH];
    for (int sample = 0; tick && sample < batch; sample++)
        for (int unit = 0; unit < size; unit++) {
            const float x = VECTOR_OF(direction, sample, tick)[unit];
            low = LEAST(x, low), high = MOST(x, high);
        }
    const Steps grid = steps_of(low, high);
    for (int traversal = direction; traversal < BLOCKS * directions; traversal += directions) {
        for (int row = 0; tick && row < ITEM_ROWS; row++)
            for (int unit = 0; unit < PITCH; unit += 16)
                TO_ARRAY(16, vectors[row] + unit, rounded(LOAD_STATE(STATE(traversal, row, tick & 1) + unit), grid));
        compute_share(ARGUMENTS, traversal, tick, share, vectors[0], PITCH);
    }
}
#endif

KERNEL(recurrent_panel) {
    UNPACK_ARGUMENTS();
    const int traversal = GLOBAL_ID / members, me = GLOBAL_ID % members;
#if TEAM
    volatile __global int *counters = COUNTER_POINTER + traversal * members * LINE;
#endif
    for (int tick = 0; tick < TICKS; tick++) {
        for (int turn = 0; turn < members; turn++) {
            const int share = (me + turn) % members;
#if TEAM
            if (*CLAIMED(share) != tick || atomic_cmpxchg(CLAIMED(share), tick, tick + 1) != tick) continue;
#endif
#if ROUNDS_VECTOR
            compute_rounded_share(ARGUMENTS, traversal, tick, share);
#else
            compute_share(ARGUMENTS, traversal, tick, share, STATE(traversal, 0, tick & 1), 4 * state_pitch);
#endif
#if TEAM
            GLOBAL_FENCE();
            *DONE(share) = tick + 1;
#endif
        }
#if TEAM
        for (int share = 0; share < members; share++)
            for (long spins = 0; *DONE(share) <= tick; spins++)
                if (spins == PATIENCE) return REPORT_STALL;
        GLOBAL_FENCE();
#endif
    }
#if TEAM
    if (atomic_inc(LEFT) < members - 1) return;
    for (int share = 0; share < members; share++) *CLAIMED(share) = *DONE(share) = 0;
    *LEFT = 0;
#endif
}
