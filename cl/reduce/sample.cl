// Chooses the next token of each row, in one group; clinfer/ir/sampling.py says how. Nothing is sorted: each pass over the
// logits counts and weighs those above a floor. A work-item has `each` neighbouring logits.
#define FLOATN WITH_LANES(float, LANES)
#define INTN WITH_LANES(int, LANES)
#define NUMBERS WITH_LANES(LANE_NUMBERS, LANES)
#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)
#define FAN_IN LEAST(GROUP_SIZE, 32)
#define BAND (GROUP_SIZE / FAN_IN)
#define PADDED(item) ((item) + (item) / BAND)  // so that the bands start in different banks
#if DEVICE_IS_CPU
#define EXP vector_exp
#else
#define EXP exp
#endif

INLINE FLOATN logits_at(PARAMETERS, int row, int at) { return NUMBERS < count - at ? logit(ARGUMENTS, row, at) : -INFINITY; }

INLINE FLOATN weights_of(FLOATN logits, float lowest, float top, float temperature) {
    const FLOATN gap = (logits - top) * LEAST(1.0f / temperature, FLT_MAX);
    const INTN counts = (logits > lowest) & (gap > -80.0f);  // subnormal numbers are slow on some processors
    return counts ? EXP(counts ? gap : 0.0f) : 0.0f;
}

INLINE float sum_of_lanes(FLOATN all) {
    float lanes[LANES], total = 0.0f;
    TO_ARRAY(LANES, lanes, all);
    EACH_LANE total += lanes[lane];
    return total;
}

INLINE uint stirred(uint state, uint key) {
    state += key + 0x9e3779b9u;
    state = (state ^ state >> 16) * 0x7feb352du;
    state = (state ^ state >> 15) * 0x846ca68bu;
    return state ^ state >> 16;
}

// Integers in the order of the floats, and back.
INLINE int ordered(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

// Leaves `mine` combined over the group, and each work-item's own in `shares`.
#define ACROSS_GROUP(mine, combine) { \
    MEET(); \
    shares[PADDED(me)] = mine; \
    MEET(); \
    if (me < FAN_IN) { \
        mine = shares[me * (BAND + 1)]; \
        UNROLL for (int other = 1; other < BAND; other++) mine = combine(mine, shares[me * (BAND + 1) + other]); \
        bands[me] = mine; \
    } \
    MEET(); \
    mine = bands[0]; \
    UNROLL for (int other = 1; other < FAN_IN; other++) mine = combine(mine, bands[other]); \
}
#define PLUS(a, b) ((a) + (b))
#define HIGHEST(a, b) ((a) < (b) || (b) != (b) ? (b) : (a))

// Steps through `values` until their sum passes `target`; never to one that is zero.
#define PICK(picked, values, first, amount) { \
    float passed = 0.0f, rest = target; \
    UNROLL for (int at = 0; at < (amount); at++) { \
        const float value = (values)[(first) + at]; \
        if (value > 0.0f && passed <= target) picked = (first) + at, rest = target - passed, passed += value; \
    } \
    target = rest; \
}

typedef struct { float shares[GROUP_SIZE + FAN_IN], bands[FAN_IN], drawn[4]; } Shared;

KERNEL(sample) {
    UNPACK_ARGUMENTS();
    GROUP_MEMORY(shared);
    GROUP_SPACE float *shares = shared->shares, *bands = shared->bands, *drawn = shared->drawn;
    AWAIT_INPUTS();
    const int row = GROUP_ID, position = position_of(ARGUMENTS, row);
    const int me = LOCAL_ID, each = (count + GROUP_SIZE * LANES - 1) / (GROUP_SIZE * LANES) * LANES;
    const int begin = LEAST(me * each, count), end = LEAST(begin + each, count);
    const float temperature = SETTING_AT(0), top_k = SETTING_AT(1), top_p = SETTING_AT(2);
    const float min_p = SETTING_AT(3);

    FLOATN highest = -INFINITY;
    INTN places = 0, undefined = 0;
    UNROLL_BY(8) for (int at = me * LANES; at < count; at += GROUP_SIZE * LANES) {
        const FLOATN logits = logits_at(ARGUMENTS, row, at);
        places = logits > highest ? at + NUMBERS : places;
        highest = logits > highest ? logits : highest;
        undefined |= logits != logits;
    }
    float lanes[LANES], indices[LANES], top = -INFINITY, chosen = INFINITY;
    TO_ARRAY(LANES, lanes, undefined ? NAN : highest);
    TO_ARRAY(LANES, indices, WITH_LANES(convert_float, LANES)(places));
    EACH_LANE top = HIGHEST(top, lanes[lane]);
    const float own_top = top;
    ACROSS_GROUP(top, HIGHEST)
    EACH_LANE chosen = lanes[lane] == top ? LEAST(chosen, indices[lane]) : chosen;
    ACROSS_GROUP(chosen, LEAST)
    const int is_defined = top - top == 0.0f, draws = is_defined && temperature > 0.0f;

    // Bisect for the highest floor that has top_k logits above it.
    int low = ordered(as_int(-INFINITY)), high = draws && top_k > 0.0f && top_k < count ? ordered(as_int(top)) : low;
    for (int round = 0; (uint)high - (uint)low > 1u; round++) {
        // Halving the values is quickest for real logits. Halving the floats between them ends for any.
        int middle = ordered(as_int(round ? 0.5f * (as_float(ordered(low)) + as_float(ordered(high))) : top - 16.0f));
        if (round > 16 || middle <= low || middle >= high) middle = low + (int)(((uint)high - (uint)low) / 2);
        FLOATN counted = 0.0f;
        const int searched = own_top > as_float(ordered(middle)) ? count : 0;
        UNROLL_BY(4) for (int at = me * LANES; at < searched; at += GROUP_SIZE * LANES)
            counted += logits_at(ARGUMENTS, row, at) > as_float(ordered(middle)) ? (FLOATN)1.0f : 0.0f;
        float above = sum_of_lanes(counted);
        ACROSS_GROUP(above, PLUS)
        low = above >= top_k ? middle : low, high = above <= top_k ? middle : high;
    }

    const float least = min_p > 0.0f ? top + temperature * log(min_p) : -INFINITY;
    float lowest = as_float(ordered(low)), allowed = INFINITY;
    for (int attempt = 0, is_open = draws, has_weight = true; is_open; attempt++) {
        FLOATN weighed = 0.0f;
        UNROLL_BY(4) for (int at = begin; at < (has_weight ? end : 0); at += LANES) weighed += weights_of(logits_at(ARGUMENTS, row, at), lowest, top, temperature);
        float total = sum_of_lanes(weighed);
        has_weight = total > 0.0f;
        ACROSS_GROUP(total, PLUS)
        const int is_settled = attempt > 0 && ((total < allowed && lowest >= least) || total == 0.0f);
        allowed = attempt ? allowed : top_p * total;
        float target = (stirred(stirred(stirred(stirred(0, SEED_AT(0)), SEED_AT(1)), position), attempt) >> 8) * 0x1p-24f * total;
        if (me == 0) {
            int band = 0, owner = 0;
            PICK(band, bands, 0, FAN_IN)
            PICK(owner, shares, band * (BAND + 1), BAND)
            drawn[2] = owner - band, drawn[3] = target;
        }
        MEET();
        target = drawn[3];
        if (me == drawn[2] && !is_settled) {
            int vector = begin, lane = 0;
            float passed = 0.0f, rest = target;
            UNROLL_BY(4) for (int at = begin; at < end; at += LANES) {
                const float weight = sum_of_lanes(weights_of(logits_at(ARGUMENTS, row, at), lowest, top, temperature));
                if (weight > 0.0f && passed <= target) vector = at, rest = target - passed, passed += weight;
            }
            target = rest;
            TO_ARRAY(LANES, lanes, weights_of(logits_at(ARGUMENTS, row, vector), lowest, top, temperature));
            PICK(lane, lanes, 0, LANES)
            TO_ARRAY(LANES, lanes, logits_at(ARGUMENTS, row, vector));
            drawn[0] = vector + lane, drawn[1] = lanes[lane];
        }
        MEET();
        chosen = drawn[0], lowest = drawn[1];
        is_open = !is_settled && (top_p < 1.0f || lowest < least);
    }
    if (me == 0) {
        require(is_defined, FLAGS_POINTER, UNDEFINED);
        RESULT_POINTER[row] = is_defined ? (int)chosen : 0;
    }
}
