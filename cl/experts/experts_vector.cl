// Few tokens' experts on a GPU. A team takes a tile of one row of the output: a work-item has four columns, and
// every SLICES'th step of the routes that are summed there. The weights of AT_ONCE steps are always on their way.
#define TEAM (QUADS * SLICES)
#define ALL_STEPS (SUMMED * STEPS)
#define BATCHES ((ALL_STEPS + AT_ONCE * SLICES - 1) / (AT_ONCE * SLICES))
#define BANDS LEAST(SLICES, 8)
#define EACH_TURN UNROLL for (int turn = 0; turn < AT_ONCE; turn++)
// A step past the end reads the last one again and is dropped, so that no load waits for a branch.
#define WANTED(batch) (((batch) * AT_ONCE + turn) * SLICES + slice)
#define TAKEN(batch) (uint)LEAST(WANTED(batch), ALL_STEPS - 1)
#define FETCH(batch) step_of(ARGUMENTS, EXPERT(TAKEN(batch) / STEPS), col < COLS ? col : 0, TAKEN(batch) % STEPS)

#if IS_SUMMED  // there is one row
#define EXPERT(slot) ROUTES_POINTER[slot]
#define SHARE(slot) as_float(ROUTES_POINTER[CHOSEN + (slot)])
#else
#define EXPERT(slot) own_expert
#define SHARE(slot) 1.0f
#endif

#if CHOOSES
typedef struct { float4 sums[GROUP_SIZE]; Choice choice; } Shared;
#else
typedef struct { float4 sums[GROUP_SIZE]; } Shared;
#endif

KERNEL(experts_vector) {
    UNPACK_ARGUMENTS();
    LOCAL_MEMORY(shared);
    const int me = LOCAL_ID, slice = me % TEAM / QUADS;
    // Spare teams repeat the last task, because they must reach the barriers.
    const int wanted = GROUP_ID * (GROUP_SIZE / TEAM) + me / TEAM, task = LEAST(wanted, tasks - 1);
    const int route = task / TILES, col = (task % TILES * QUADS + me % QUADS) * 4;
    AWAIT_INPUTS();
#if CHOOSES
    choose_experts(ARGUMENTS, 0, &shared->choice);
    const int own_expert = shared->choice.experts[route];
#else
    const int own_expert = EXPERT_OF(route);
#endif
    Step fetched[AT_ONCE];
    EACH_TURN fetched[turn] = FETCH(0);
    float4 sums = 0.0f, biases = 0.0f;
    for (int slot = slice; HAS_BIAS && slot < SUMMED; slot += SLICES) biases += BIAS(EXPERT(slot), col) * SHARE(slot);

    const int first_row = ROW_OF_A(route);
    NO_UNROLL for (int batch = 0; batch < BATCHES; batch++)
        EACH_TURN {
            const int slot = TAKEN(batch) / STEPS, level = TAKEN(batch) % STEPS * STEP, start = first_row + slot * a_slot_stride;
            float4 part = 0.0f;
            UNROLL for (int at = 0; at < STEP; at += 4) {
                const float4 a = DEPTH % STEP ? QUAD_OF_A(start, level + at) : LOAD_A(start + level + at);
                part += a.x * UNSCALED(fetched[turn], at, UNIT);
                part += a.y * UNSCALED(fetched[turn], at + 1, UNIT);
                part += a.z * UNSCALED(fetched[turn], at + 2, UNIT);
                part += a.w * UNSCALED(fetched[turn], at + 3, UNIT);
            }
            if (ALL_STEPS % (AT_ONCE * SLICES) == 0 || WANTED(batch) < ALL_STEPS) sums += part * SHARE(slot) * SCALES(fetched[turn]);
            if (batch + 1 < BATCHES) fetched[turn] = FETCH(batch + 1);
        }
    sums = sums * (1.0f / UNIT) + biases;

#if SLICES > BANDS
    shared->sums[me] = sums;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice < BANDS) {
        UNROLL_UNLESS_TIGHT for (int other = BANDS; other < SLICES; other += BANDS) sums += shared->sums[me + other * QUADS];
    }
#endif
#if SLICES > 1
    if (slice < BANDS) shared->sums[me] = sums;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice == 0) {
        UNROLL for (int other = 1; other < BANDS; other++) sums += shared->sums[me + other * QUADS];
    }
#endif
    if (slice == 0 && wanted == task) finish_quad(ARGUMENTS, route, col, sums);
}
