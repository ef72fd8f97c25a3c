// Fetches the operands of a GPU's product as words, each of WORD_LEVELS neighbouring levels: a float, two halves or
// four bytes. What is fetched is converted only when it is used, since converting would wait for it.
//
// A piece of a row of A has PIECE levels, in up to four words.
#if WORD_LEVELS == 1
#define PIECE 4
#define PIECE_AT(at) as_uint4(LOAD_A(at))
#elif NARROW_A
#define PIECE 4
#ifdef A_AT
#define PIECE_AT(at) two_words(*(__global const uint2 *)A_AT(at))
#else
#define PIECE_AT(at) two_words(bits_of_halves(LOAD_A(at)))
#endif
#else
#define PIECE (4 * WORD_LEVELS)
#define PIECE_AT(at) (*(__global const uint4 *)A_AT(at))
#endif
#define FETCH_PIECE(row, position) (A_EXISTS(row, position) ? PIECE_AT(A_ADDRESS(row, position)) : (uint4)0)

// A run of four columns of B has RUN levels, and is held in RUN_SIZE vectors. Packed weights are decoded once a run.
#define RUN_WORDS (RUN / WORD_LEVELS)
// Two levels of four columns, in halves. A word has two columns, or with PAIRS_LEVELS both levels of one.
#if WORD_LEVELS == 2
INLINE uint4 paired(float4 even, float4 odd) {
    if (!PAIRS_LEVELS) return four_words(bits_of_halves(even), bits_of_halves(odd));
    return four_words(bits_of_halves((float4)(even.x, odd.x, even.y, odd.y)), bits_of_halves((float4)(even.z, odd.z, even.w, odd.w)));
}
#endif

#if PACKED_RUNS
#define RUN PER_WORD
#define RUN_SIZE 3
#define FETCH_RUN(run, at) \
    run[0] = WORDS_FOR(CODES, at), \
    run[1] = STORED_SCALES(CODES, BLOCK_AT(at)), \
    run[2] = as_uint4(zeros_from(CODES + zeros_at, BLOCK_AT(at)))
#define LEVEL_OF_RUN(run, level) (CENTRED(run[0], level, as_float4(run[2]), 1.0f) * FLOATS_OF(HALF_SCALES, run[1]))
#if WORD_LEVELS == 4
#define WORDS_OF_RUN(run, index) as_uint4(BYTES_OF_CODES(run[0], index, as_float4(run[2])))
#elif WORD_LEVELS == 2
#define WORDS_OF_RUN(run, index) paired(LEVEL_OF_RUN(run, 2 * (index)), LEVEL_OF_RUN(run, 2 * (index) + 1))
#else
#define WORDS_OF_RUN(run, index) as_uint4(LEVEL_OF_RUN(run, index))
#endif

#else
#define RUN WORD_LEVELS
#define RUN_SIZE 1
#if WORD_LEVELS == 1
#define FETCH_RUN(run, at) run[0] = as_uint4(LOAD_B(at))
#define WORDS_OF_RUN(run, index) run[0]
#elif defined(B_AT)
#define FETCH_RUN(run, at) run[0] = four_words(*(__global const uint2 *)B_AT(at), *(__global const uint2 *)B_AT((at) + PANEL))
#define WORDS_OF_RUN(run, index) (PAIRS_LEVELS ? interleaved_halves((uint2)(run[0].x, run[0].y), (uint2)(run[0].z, run[0].w)) : run[0])
#else
#define FETCH_RUN(run, at) run[0] = paired(LOAD_B(at), LOAD_B((at) + PANEL))
#define WORDS_OF_RUN(run, index) run[0]
#endif
#endif

// For a group that passes a tile of B through local memory, as [word, column] with rows `pitch` vectors apart.
#define B_QUADS (TILE_COLS / 4)
#define RUNS_AT_ONCE (GROUP_SIZE / B_QUADS)
#define B_LOADS ((TILE_DEPTH / RUN + RUNS_AT_ONCE - 1) / RUNS_AT_ONCE)
#define OWN_RUN(i) (me / B_QUADS + (i) * RUNS_AT_ONCE)
#define EACH_OWN_RUN UNROLL for (int i = 0; i < B_LOADS; i++) if (TILE_DEPTH / RUN % RUNS_AT_ONCE == 0 || OWN_RUN(i) < TILE_DEPTH / RUN)
#define FETCH_TILE_OF_B(runs, at) EACH_OWN_RUN FETCH_RUN(runs[i], (at) + OWN_RUN(i) * RUN * PANEL)
#define STORE_TILE_OF_B(runs, tile, pitch) \
    EACH_OWN_RUN UNROLL for (int word = 0; word < RUN_WORDS; word++) \
        tile[(OWN_RUN(i) * RUN_WORDS + word) * (pitch) + me % B_QUADS] = WORDS_OF_RUN(runs[i], word)
