// Many tokens' experts on a CPU. A work-item lists the routes to one expert, and multiplies them by `span` of its
// panels. It decodes BLOCK levels of a panel at a time, for up to BAND routes.
#define BLOCK 96
#define BAND 120
#define EACH_SUM(height) UNROLL for (int i = 0; i < (height); i++) UNROLL for (int j = 0; j < ITEM_VECTORS; j++)
#define ADD_TILE(height) \
    NO_UNROLL for (int first = 0; first < VECTORS; first += ITEM_VECTORS) { \
        float16 sums[height][ITEM_VECTORS]; \
        EACH_SUM(height) sums[i][j] = 0.0f; \
        UNROLL_BY(2) for (long level = 0; level < levels; level++) EACH_SUM(height) sums[i][j] += a[i][level] * b[level][first + j]; \
        EACH_SUM(height) totals[top + i][first + j] += sums[i][j]; \
    }

KERNEL(experts_panel) {
    UNPACK_ARGUMENTS();
    const int pieces = (TILES + span - 1) / span, piece = GLOBAL_ID % pieces, expert = GLOBAL_ID / pieces % EXPERTS;
    const int first_row = GLOBAL_ID / pieces / EXPERTS * MOST_ROWS;
    int routes[MOST_ROWS + 1], count = 0;
    for (int route = first_row * CHOSEN; route < LEAST(first_row + MOST_ROWS, rows) * CHOSEN; route++)
        routes[count] = route, count += EXPERT_OF(route) == expert;

    float16 b[BLOCK][VECTORS], totals[BAND + ITEM_ROWS][VECTORS];
    float a[ITEM_ROWS][BLOCK];
    NO_UNROLL for (int left = piece * span * PANEL; left < LEAST((piece + 1) * span * PANEL, COLS); left += PANEL)
        NO_UNROLL for (int done = 0; done < count; done += BAND) {
            const int height = LEAST(BAND, count - done);
            NO_UNROLL for (int i = 0; i < height + ITEM_ROWS; i++) EACH_VECTOR totals[i][j] = BIAS(expert, left + 16 * j);
            NO_UNROLL for (int start = 0; start < DEPTH; start += BLOCK) {
                const int levels = LEAST(BLOCK, STEPS * STEP - start);
                NO_UNROLL for (int at = 0; at < levels; at += STEP)
                    EACH_VECTOR {
                        const Step step = step_of(ARGUMENTS, expert, left + 16 * j, (start + at) / STEP);
#if PACKED
                        PREFETCH(WORDS_OF(expert, left, (start + at + BLOCK) / STEP) + 16 * j);
#endif
                        UNROLL for (int level = 0; level < STEP; level++) b[at + level][j] = UNSCALED(step, level, 1.0f) * SCALES(step);
                    }
                NO_UNROLL for (int top = 0; top < height; top += ITEM_ROWS) {
                    const int tall = LEAST(ITEM_ROWS, (height - top + 1) & ~1);
                    NO_UNROLL for (int i = 0; i < tall; i++) {
                        const int from = ROW_OF_A(routes[done + LEAST(top + i, height - 1)]);
                        if (start + BLOCK <= DEPTH) {
                            UNROLL for (int at = 0; at < BLOCK; at += 16) TO_ARRAY(16, a[i] + at, LOAD_WIDE_A(from + start + at));
                        } else {
                            NO_UNROLL for (int at = 0; at < levels; at += 4) TO_ARRAY(4, a[i] + at, QUAD_OF_A(from, start + at));
                        }
                    }
                    if (tall == ITEM_ROWS) ADD_TILE(ITEM_ROWS)
                    else if (ITEM_ROWS > 4 && tall == 4) ADD_TILE(4)
                    else ADD_TILE(2)
                }
            }
            NO_UNROLL for (int i = 0; i < height; i++) finish_panel(ARGUMENTS, routes[done + i], left, totals[i]);
        }
}
