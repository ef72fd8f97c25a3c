// Many tokens' experts on a GPU. A work-group lists the routes to one expert, and multiplies them by a tile of its
// columns, TILE_ROWS at a time. The list's order is left to chance, since no route's result depends on it.
// A work-item has four columns of ITEM_ROWS routes, and rests if the list ends before them.
#define ITEM_ROWS 8
#define TILE_ROWS (GROUP_SIZE / QUADS * ITEM_ROWS)
#define BLOCK 32
#define EACH_ROW UNROLL for (int i = 0; i < ITEM_ROWS; i++)

KERNEL(experts_tiled) {
    UNPACK_ARGUMENTS();
    __local float4 a[TILE_ROWS][BLOCK / 4], b[BLOCK][QUADS];
    __local int routes[MOST_ROWS], listed[1];
    const int me = LOCAL_ID, quad = me % QUADS, top = me / QUADS * ITEM_ROWS;
    const int col = (GROUP_ID % TILES * QUADS + quad) * 4, expert = GROUP_ID / TILES % EXPERTS;
    const int first_row = GROUP_ID / TILES / EXPERTS * MOST_ROWS;
    if (me == 0) *listed = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int route = first_row * CHOSEN + me; route < LEAST(first_row + MOST_ROWS, rows) * CHOSEN; route += GROUP_SIZE)
        if (EXPERT_OF(route) == expert) routes[atomic_inc(listed)] = route;
    barrier(CLK_LOCAL_MEM_FENCE);
    const int count = *listed;

    NO_UNROLL for (int done = 0; done < count; done += TILE_ROWS) {
        float4 sums[ITEM_ROWS], totals[ITEM_ROWS];
        EACH_ROW sums[i] = totals[i] = 0.0f;
        NO_UNROLL for (int start = 0; start < DEPTH; start += BLOCK) {
            UNROLL for (int turn = 0; turn < TILE_ROWS * BLOCK / 4 / GROUP_SIZE; turn++) {
                const int row = (turn * GROUP_SIZE + me) / (BLOCK / 4), at = me % (BLOCK / 4);
                a[row][at] = QUAD_OF_A(ROW_OF_A(routes[LEAST(done + row, count - 1)]), start + 4 * at);
            }
            NO_UNROLL for (int at = me / QUADS * STEP; at < BLOCK; at += GROUP_SIZE / QUADS * STEP) {
                const Step step = step_of(ARGUMENTS, expert, col < COLS ? col : 0, LEAST((start + at) / STEP, STEPS - 1));
                UNROLL for (int level = 0; level < STEP; level++)
                    b[at + level][quad] = DEPTH % BLOCK == 0 || start + at < DEPTH ? UNSCALED(step, level, 1.0f) * SCALES(step) : 0.0f;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            if (done + top < count) {
                UNROLL_BY(2) for (int at = 0; at < BLOCK / 4; at++) {
                    const float4 x = b[4 * at][quad], y = b[4 * at + 1][quad], z = b[4 * at + 2][quad], w = b[4 * at + 3][quad];
                    EACH_ROW {
                        const float4 own = a[top + i][at];
                        sums[i] += own.x * x, sums[i] += own.y * y, sums[i] += own.z * z, sums[i] += own.w * w;
                    }
                }
                if (LONG_SUMS) EACH_ROW totals[i] += sums[i], sums[i] = 0.0f;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        const float4 bias = BIAS(expert, col);
        EACH_ROW if (done + top + i < count) finish_quad(ARGUMENTS, routes[done + top + i], col, (LONG_SUMS ? totals[i] : sums[i]) + bias);
    }
}
