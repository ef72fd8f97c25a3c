// What the recurrent kernels share. A traversal is one direction of ITEM_ROWS samples, and depends on no other.
// Its tick 0 sets the state, and each later tick is one phase of one step: the weights times the state's
// vector, and then the layer's updates for each unit. LANES neighbouring units are computed at once.
typedef int4 Moment;  // Mesa's compilers would keep a struct in scratch memory
#define DIRECTION(moment) (moment).x
#define FIRST_SAMPLE(moment) (moment).y
#define TIME_STEP(moment) (moment).z
#define PHASE(moment) (moment).w

// A sample's state is four rows of `state_pitch`: the vector for even ticks and for odd, and two carried values.
#define STATE(traversal, row, part) (STATE_POINTER + (((traversal) * ITEM_ROWS + (row)) * 4 + (part)) * state_pitch)
#define TICKS (1 + steps * PHASES)
// A phase with fewer than GATES repeats the last gate, and ignores the result.
#define WEIGHTS_OF(moment, gate, tile, panel) \
    WEIGHT_AT((DIRECTION(moment) * ALL_GATES + LEAST(PHASE(moment) * GATES + (gate), ALL_GATES - 1)) * \
              gate_stride + (tile) * packed_depth * (panel))

#if ROUNDS_VECTOR
// The vector is rounded to 256 steps over the range of the whole batch's, so one team takes all of a direction's
// traversals, which are every `directions`th.
#define BLOCKS ((batch + ITEM_ROWS - 1) / ITEM_ROWS)
#define VECTOR_OF(direction, sample, tick) STATE((sample) / ITEM_ROWS * directions + (direction), (sample) % ITEM_ROWS, (tick) & 1)
typedef struct { float step, lowest; } Steps;

INLINE Steps steps_of(float low, float high) {
    const float step = high == low ? 1.0f : (high - low) / 255.0f;
    const Steps result = {step, -rint(-low / step)};
    return result;
}

INLINE RESULT rounded(RESULT x, Steps grid) {
    const RESULT whole = (x / grid.step + 12582912.0f) - 12582912.0f;
    return (whole < grid.lowest ? (RESULT)grid.lowest : whole > grid.lowest + 255.0f ? (RESULT)(grid.lowest + 255.0f) : whole) * grid.step;
}
#else
#define BLOCKS 1
#endif

INLINE Moment moment_of(PARAMETERS, int traversal, int tick) {
    const int direction = traversal % directions, taken = (tick - 1) / PHASES;
    return (Moment)(
        direction, traversal / directions * ITEM_ROWS, direction + reverse ? steps - 1 - taken : taken, (tick - 1) % PHASES);
}

INLINE void set_state(PARAMETERS, int traversal, int row, int unit) {
    const int direction = traversal % directions, sample = LEAST(traversal / directions * ITEM_ROWS + row, batch - 1);
    STORE_STATE(STATE(traversal, row, 1) + unit, first_hidden(ARGUMENTS, direction, sample, unit));
    STORE_STATE(STATE(traversal, row, 2) + unit, first_cell(ARGUMENTS, direction, sample, unit));
    STORE_STATE(STATE(traversal, row, 3) + unit, (RESULT)0.0f);
}

// All but the products.
INLINE void gather_operands(PARAMETERS, int traversal, int tick, Moment now, int row, int unit, RESULT *operands) {
    const int sample = LEAST(FIRST_SAMPLE(now) + row, batch - 1);
    UNROLL for (int gate = 0; gate < ALL_GATES; gate++)
        operands[FIRST_INPUT + gate] = input(ARGUMENTS, DIRECTION(now), TIME_STEP(now), sample, gate, unit);
    operands[FIRST_STATE] = LOAD_STATE(STATE(traversal, row, tick & 1) + unit);
    UNROLL for (int at = 1; at < 3; at++) operands[FIRST_STATE + at] = LOAD_STATE(STATE(traversal, row, 1 + at) + unit);
    UNROLL for (int at = 0; at < PARAMETER_ROWS; at++)
        operands[FIRST_PARAMETER + at] = parameter(ARGUMENTS, DIRECTION(now), at, unit);
}

INLINE void advance_unit(PARAMETERS, int traversal, int tick, Moment now, int row, int unit, const RESULT *operands) {
    const int sample = FIRST_SAMPLE(now) + row;
    const int is_running = TIME_STEP(now) < length_of(ARGUMENTS, LEAST(sample, batch - 1));
#define NEXT(at) (is_running ? update(ARGUMENTS, 3 * PHASE(now) + at, operands) : operands[FIRST_STATE + at])
    const RESULT hidden = NEXT(0), cell = NEXT(1), carried = NEXT(2);
    STORE_STATE(STATE(traversal, row, ~tick & 1) + unit, hidden);
    STORE_STATE(STATE(traversal, row, 2) + unit, cell);
    STORE_STATE(STATE(traversal, row, 3) + unit, carried);
    if (sample >= batch || PHASE(now) < PHASES - 1) return;
    NO_UNROLL for (int at = 0; at < (tick == TICKS - 1 ? 3 : 1); at++) {
        const RESULT result = at == 2 ? cell : at == 1 || is_running ? hidden : (RESULT)0.0f;
        epilogue(ARGUMENTS, ((at ? steps + at - 1 : TIME_STEP(now)) * batch + sample) * directions + DIRECTION(now), unit, result);
    }
}
