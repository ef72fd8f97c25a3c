// Linear attention over a whole sequence. A state's columns do not depend on each other, so a work-item keeps
// LEVELS levels of LANES columns to itself, and SLICES work-items share those columns. They meet once for a token:
// the query reads the state before the update, and its overlap with the key makes up for that.
#define VECTOR RESULT
#define RUN_OF_LEVELS WITH_LANES(float, RUN)
#define COLUMNS (GROUP_SIZE / SLICES)
#define IN_DEPTH(level, run) (DEPTH == SLICES * LEVELS ? (run) : WITH_LANES(LANE_NUMBERS, RUN) < DEPTH - (level) ? (run) : (RUN_OF_LEVELS)0.0f)
#if DEVICE_IS_CPU
#define EACH_LEVEL(step) UNROLL_BY(4) for (int i = 0; i < LEVELS; i += step)
#define PARTS 4  // so that additions need not wait for one another
#else
#define EACH_LEVEL(step) UNROLL for (int i = 0; i < LEVELS; i += step)
#define PARTS 1
#endif

typedef struct { float query[LEVELS], key[LEVELS], decay[DECAYS > 1 ? LEVELS : 1], rate; VECTOR value; } Token;
typedef struct { float2 readings[2][SLICES][COLUMNS]; float overlaps[2][SLICES]; } Shared;

INLINE void read_token(PARAMETERS, int row, int reader, int first, int col, Token *token) {
    const int head = reader / (READERS / HEADS);
    EACH_LEVEL(RUN) {
        const int level = first + i < DEPTH ? first + i : 0;
        TO_ARRAY(RUN, token->query + i, IN_DEPTH(first + i, query_of(ARGUMENTS, row, reader / (READERS / QUERY_HEADS), level)));
        TO_ARRAY(RUN, token->key + i, IN_DEPTH(first + i, key_of(ARGUMENTS, row, head / (HEADS / KEY_HEADS), level)));
#if DECAYS > 1
        TO_ARRAY(RUN, token->decay + i, IN_DEPTH(first + i, decay_of(ARGUMENTS, row, head, level)));
#endif
    }
#if DECAYS == 1
    token->decay[0] = decay_of(ARGUMENTS, row, head, 0);
#endif
#if HAS_RATE
    token->rate = rate_of(ARGUMENTS, row, head);
#endif
    token->value = value_of(ARGUMENTS, row, head, col);
}

KERNEL(linear_attention) {
    UNPACK_ARGUMENTS();
#if SLICES > 1
    LOCAL_MEMORY(shared);
#endif
    const int slice = LOCAL_ID / COLUMNS, column = LOCAL_ID % COLUMNS, first = slice * LEVELS;
    const int wanted = (GROUP_ID % STRIPS * COLUMNS + column) * LANES, col = wanted < SIZE ? wanted : 0;
    const int reader = GROUP_ID / STRIPS % READERS, sample = GROUP_ID / STRIPS / READERS, head = reader / (READERS / HEADS);
    AWAIT_INPUTS();
    VECTOR state[LEVELS];
    EACH_LEVEL(1) state[i] = first + i < DEPTH ? past_of(ARGUMENTS, sample, head, first + i, col) : (VECTOR)0.0f;
    Token now, next;
    if (!DEVICE_IS_CPU) read_token(ARGUMENTS, sample * tokens, reader, first, col, &next);

    NO_UNROLL for (int token = 0; token < tokens; token++) {
        // On a GPU the next token is on its way meanwhile.
        if (!DEVICE_IS_CPU) now = next;
        read_token(ARGUMENTS, sample * tokens + LEAST(token + !DEVICE_IS_CPU, tokens - 1), reader, first, col, DEVICE_IS_CPU ? &now : &next);
        VECTOR recalls[PARTS], answers[PARTS];
        float overlaps[PARTS];
        UNROLL for (int part = 0; part < PARTS; part++) recalls[part] = answers[part] = 0.0f, overlaps[part] = 0.0f;
        EACH_LEVEL(PARTS) UNROLL for (int part = 0; part < PARTS; part++) {
            if (DECAYS) state[i + part] *= now.decay[DECAYS > 1 ? i + part : 0];
            recalls[part] += now.key[i + part] * state[i + part], answers[part] += now.query[i + part] * state[i + part];
            overlaps[part] += now.query[i + part] * now.key[i + part];
        }
        VECTOR recalled = 0.0f, answer = 0.0f;
        float overlap = 0.0f;
#if SLICES > 1
        shared->readings[token & 1][slice][column] = (float2)(recalls[0], answers[0]);
        if (column == 0) shared->overlaps[token & 1][slice] = overlaps[0];
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int other = 0; other < SLICES; other++) {
            const float2 reading = shared->readings[token & 1][other][column];
            recalled += reading.x, answer += reading.y, overlap += shared->overlaps[token & 1][other];
        }
#else
        UNROLL for (int part = 0; part < PARTS; part++) recalled += recalls[part], answer += answers[part], overlap += overlaps[part];
#endif
        const VECTOR update = HAS_RATE ? now.rate * (now.value - recalled) : now.value;
        EACH_LEVEL(1) state[i] += now.key[i] * update;
        if (slice == 0 && wanted == col) epilogue(ARGUMENTS, (sample * tokens + token) * READERS + reader, col, answer + overlap * update);
        if (token >= tokens - kept && wanted == col && reader % (READERS / HEADS) == 0) {
            const int row = first_state_row + ((sample * kept + token - (tokens - kept)) * HEADS + head) * DEPTH + first;
            EACH_LEVEL(1) if (first + i < DEPTH) STORE_STATE(ARGUMENTS, row + i, col, state[i]);
        }
    }
}
