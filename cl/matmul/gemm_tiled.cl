// The product through local memory, for desktop GPUs. The depth passes TILE_DEPTH levels at a time, which SLICES
// teams within the group divide.
#define TILE_WORDS (TILE_DEPTH / WORD_LEVELS)
#define A_PITCH (TILE_ROWS + 4)  // the spare quad spreads the transposing stores over the banks
#define A_QUADS (TILE_WORDS / 4)
#define A_LOADS (TILE_ROWS * A_QUADS / GROUP_SIZE)
#define PIECES (4 * WORD_LEVELS / PIECE)  // in a quad of words
#define STAGE_QUADS (TILE_WORDS * (A_PITCH + TILE_COLS) / 4)
#ifdef cl_intel_subgroups  // whose compiler spills the loads that it moves to the top of these loops
#define UNROLL_TURNS UNROLL_BY(WORD_LEVELS == 2 ? 4 : TILE_WORDS / SLICES)
#define UNROLL_TEAMS NO_UNROLL
#else
#define UNROLL_TURNS UNROLL_UNLESS_TIGHT
#define UNROLL_TEAMS UNROLL_UNLESS_TIGHT
#endif

FOUR_WAVES KERNEL(gemm_tiled) {
    UNPACK_ARGUMENTS();
    __local uint4 tiles[MOST(STAGES * STAGE_QUADS, (SLICES - 1) * TILE_ROWS * B_QUADS)];
    FIND_TILE();
    const uint slice = me / TEAM;

    RowOfA a_rows[A_LOADS];
    UNROLL for (int i = 0; i < A_LOADS; i++)
        a_rows[i] = row_of_a(ARGUMENTS, batch, top + me / A_QUADS + i * (GROUP_SIZE / A_QUADS));
    const Depth step = depth_at(ARGUMENTS, TILE_DEPTH), piece = depth_at(ARGUMENTS, PIECE);
    Depth position = depth_at(ARGUMENTS, first + me % A_QUADS * 4 * WORD_LEVELS);
    int b_at = START_OF_B(left + (int)(me % B_QUADS) * 4) + first * PANEL;

    uint4 next_a[A_LOADS][PIECES], next_b[B_LOADS][RUN_SIZE];
#define FETCH_TILES() \
    UNROLL for (int i = 0; i < A_LOADS; i++) { \
        next_a[i][0] = FETCH_PIECE(a_rows[i], position); \
        if (PIECES > 1) next_a[i][PIECES - 1] = FETCH_PIECE(a_rows[i], advance(ARGUMENTS, position, piece)); \
    } \
    FETCH_TILE_OF_B(next_b, b_at); \
    position = advance(ARGUMENTS, position, step); \
    b_at += TILE_DEPTH * PANEL;
    FETCH_TILES()

    DECLARE_SUMS();
    int stage = 0;
    for (int k = first; k < end; k += TILE_DEPTH, stage = STAGES - 1 - stage) {
        __local uint4 *tile_a = tiles + stage * STAGE_QUADS, *tile_b = tile_a + TILE_WORDS * A_PITCH / 4;
        UNROLL for (int i = 0; i < A_LOADS; i++) {
            __local uint *to = (__local uint *)tile_a + me % A_QUADS * 4 * A_PITCH + me / A_QUADS + i * (GROUP_SIZE / A_QUADS);
            UNROLL for (int word = 0; word < 4; word++) to[word * A_PITCH] = LANE_OF(next_a[i][word * PIECES / 4], word % (4 / PIECES));
        }
        STORE_TILE_OF_B(next_b, tile_b, B_QUADS);
        barrier(CLK_LOCAL_MEM_FENCE);
        // The next tiles travel while these are multiplied.
        if (k + TILE_DEPTH < end) { FETCH_TILES() }
        START_PERIOD(k);
        UNROLL_TURNS for (int turn = 0; turn < TILE_WORDS / SLICES; turn++) {
            const int word = slice * (TILE_WORDS / SLICES) + turn;
            uint4 b[QUADS];
            EACH_QUAD b[j] = tile_b[word * B_QUADS + j * ACROSS + my_col];
            UNROLL for (int four = 0; four < ITEM_ROWS / 4; four++) {
                const uint4 a = tile_a[word * (A_PITCH / 4) + four * DOWN + my_row];
                EACH_QUAD UNROLL for (int i = 0; i < 4; i++) ADD_WORDS(4 * four + i, j, LANE_OF(a, i), b[j]);
            }
        }
        const int is_last = k + TILE_DEPTH >= end;
        if (TILE_DEPTH == PERIOD * SLICES || (uint)(k + TILE_DEPTH - first) % (PERIOD * SLICES) == 0 || is_last) { END_PERIOD(is_last); }
#if STAGES == 1
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
    }

#if SLICES > 1
#define SHARE(team) tiles[(((team) - 1) * ITEM_ROWS * QUADS + i * QUADS + j) * TEAM + me % TEAM]
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_ROW EACH_QUAD if (slice > 0) SHARE(slice) = as_uint4(sums[i][j]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice > 0) return;
    UNROLL_TEAMS for (int team = 1; team < SLICES; team++) EACH_ROW EACH_QUAD sums[i][j] += as_float4(SHARE(team));
#endif
    FINISH_TILE();
}
