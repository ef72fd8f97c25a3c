// A work-group finds the CHOSEN largest of a row's EXPERTS keys. Each key's rank is the number of those ahead of it.
#define KEY_QUADS ((EXPERTS + 3) / 4)

typedef struct { int4 keys[KEY_QUADS]; int experts[CHOSEN]; } Choice;

INLINE void choose_experts(PARAMETERS, int row, GROUP_SPACE Choice *choice) {
    GROUP_SPACE int *keys = (GROUP_SPACE int *)choice->keys;
    NO_UNROLL for (int expert = LOCAL_ID; expert < 4 * KEY_QUADS; expert += GROUP_SIZE)
        keys[expert] = expert < EXPERTS ? key_of(ARGUMENTS, row, expert) : INT_MIN;
    MEET();
    NO_UNROLL for (int expert = LOCAL_ID; expert < EXPERTS; expert += GROUP_SIZE) {
        const int own = keys[expert];
        int4 ahead = 0;
        UNROLL_BY(8) for (int quad = 0; quad < KEY_QUADS; quad++) {
            const int4 others = choice->keys[quad], places = 4 * quad + LANE_NUMBERS4;
            ahead -= (others > own) | ((others == own) & (PREFERS_LAST ? places > expert : places < expert));
        }
        const int rank = ahead.x + ahead.y + ahead.z + ahead.w;
        if (rank < CHOSEN) choice->experts[rank] = expert;
    }
    MEET();
}
