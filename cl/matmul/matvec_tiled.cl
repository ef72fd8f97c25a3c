// The product of one row for GPUs. A group computes the row into local memory, CHUNK elements at a time.
// Each of its teams takes a tile: a work-item has four columns, and every SLICES'th step of STEP levels.
// The weights of AT_ONCE steps are always on their way, the first of them while the row is computed.
#define QUADS (TILE_COLS / 4)
#define TEAM (QUADS * SLICES)
#define STEPS ((DEPTH + STEP - 1) / STEP)
#define CHUNK_STEPS (CHUNK / STEP)
#define BATCHES ((CHUNK_STEPS + AT_ONCE * SLICES - 1) / (AT_ONCE * SLICES))
#define EACH_TURN UNROLL for (int turn = 0; turn < AT_ONCE; turn++)

// A step's weights are held in HELD vectors. FETCH_STEP fills them, and ADD_STEP adds their products with `row` to `part`.
// They are macros, since Mesa keeps in scratch memory an array that is passed to a function or lies in a struct.
#if PACKED
#define STEP_WORDS (STEP / PER_WORD)
#define HELD (STEP_WORDS + 2)  // with the scales and the zero points
#define SCALES(held) FLOATS_OF(HALF_SCALES, held[STEP_WORDS])
#define ZEROS(held) as_float4(held[STEP_WORDS + 1])
// In bytes, so that a step's address takes one multiplication.
#define BYTE_OF(levels, level, size) (col / PANEL * ((levels) * PANEL * (size)) + col % PANEL * (size) + (level) * (PANEL * (size)))
#define BLOCK_OF(step, size) BYTE_OF(PACKED_DEPTH / SCALE_BLOCK, (step) / (SCALE_BLOCK / STEP), size)
#define FETCH_STEP(held, step) \
    UNROLL for (int word = 0; word < STEP_WORDS; word++) \
        held[word] = WORDS_AT((__global const char *)b + BYTE_OF(PACKED_DEPTH / PER_WORD, step * STEP_WORDS + word, 4)); \
    held[STEP_WORDS] = STORED(HALF_SCALES, (__global const char *)b + (4u * scales_at + BLOCK_OF(step, 4 >> HALF_SCALES))); \
    held[STEP_WORDS + 1] = as_uint4(zeros_from(b + zeros_at, BLOCK_OF(step, 1)))

#if ROUNDS  // a step's levels of the row are two words of bytes, and what a byte of one stands for
#define UNIT (1 / BYTE_UNIT)
#define ADD_STEP(part, held, row) \
    const float4 a = row[0]; \
    const int4 dots = add_dots(as_int(a.x), BYTES_OF_CODES(held[0], 0, ZEROS(held)), 0); \
    part = convert_float4(add_dots(as_int(a.y), BYTES_OF_CODES(held[STEP_WORDS - 1], 1, ZEROS(held)), dots)) * a.z * SCALES(held)
#else
#define UNIT SMALL_UNIT
#define ADD_STEP(part, held, row) \
    UNROLL for (int level = 0; level < STEP; level++) \
        part += LANE_OF(row[level / 4], level % 4) * CENTRED(held[level / PER_WORD], level % PER_WORD, ZEROS(held), UNIT); \
    part *= SCALES(held)
#endif

#else
#define UNIT 1.0f
#define IS_HALF (WEIGHT_BYTES == 2)
#if PANEL == 1  // as tensor cores want them: a vector has levels of one column
#define HELD (IS_HALF ? 4 : 8)
#define FETCH_STEP(held, step) \
    UNROLL for (int at = 0; at < HELD; at++) held[at] = STORED(false, b + LEAST(col + at % 4, last_col) * PACKED_DEPTH + step * STEP + at / 4 * 4)
INLINE float column_product(uint4 first, uint4 second, float4 a, float4 b) {
    const float4 near = FLOATS_OF(IS_HALF, first), far = IS_HALF ? halves_of(first.zw) : as_float4(second);
    return a.x * near.x + a.y * near.y + a.z * near.z + a.w * near.w + b.x * far.x + b.y * far.y + b.z * far.z + b.w * far.w;
}
#define COLUMN(held, at, row) column_product(held[at], held[HELD - 4 + at], row[0], row[1])
#define ADD_STEP(part, held, row) part = (float4)(COLUMN(held, 0, row), COLUMN(held, 1, row), COLUMN(held, 2, row), COLUMN(held, 3, row))
#else
#define HELD STEP
#define FETCH_STEP(held, step) \
    UNROLL for (int at = 0; at < HELD; at++) \
        held[at] = STORED(IS_HALF, ADDRESS(B_TYPE, b, (col / PANEL * PACKED_DEPTH + step * STEP + at) * PANEL + col % PANEL))
#define ADD_STEP(part, held, row) UNROLL for (int level = 0; level < STEP; level++) part += LANE_OF(row[0], level) * FLOATS_OF(IS_HALF, held[level])
#endif
#endif

// The row lies in local memory in vectors of ROW_LEVELS levels.
#if ROUNDS
#define ROW_LEVELS 8
INLINE float4 vector_of_row(PARAMETERS, int col, const float *statistics) {
    const float4 near = row_at(ARGUMENTS, 0, col, statistics), far = row_at(ARGUMENTS, 0, col + 4, statistics);
    const float step = rounding_step(largest_magnitude(near, largest_magnitude(far, 0.0f)));
    const int2 words = rounded_levels(near, far, step);
    return (float4)(as_float(words.x), as_float(words.y), step, 0.0f);
}
#else
#define ROW_LEVELS 4
INLINE float4 vector_of_row(PARAMETERS, int col, const float *statistics) { return row_at(ARGUMENTS, 0, col, statistics); }
#endif
#define CHUNK_VECTORS (CHUNK / ROW_LEVELS)

// Sums are joined in two rounds: BAND work-items' first, through shuffles or else local memory.
#if SUB_GROUP > 1
#define BAND SUB_GROUP
#else
#define BAND (GROUP_SIZE < 4 ? 1 : LEAST(GROUP_SIZE, 16))
#endif
#define TEAM_BAND MOST(LEAST(BAND, TEAM), QUADS)

typedef struct { float4 row[CHUNK_VECTORS], shares[GROUP_SIZE]; float bands[STAGES + 1][GROUP_SIZE / BAND]; } Shared;

FOUR_WAVES KERNEL(matvec_tiled) {
    UNPACK_ARGUMENTS();
    LOCAL_MEMORY(shared);
    __local float4 *row = shared->row, *shares = shared->shares;
    const uint me = LOCAL_ID;
    const int slice = me % TEAM / QUADS;
    // Spare teams repeat the last tile, because they must reach the barriers.
    const int wanted = GROUP_ID * (GROUP_SIZE / TEAM) + me / TEAM, tile = LEAST(wanted, tiles - 1);
    const int own_col = (tile - OF_PART(first_tile)) * TILE_COLS + me % QUADS * 4, last_col = OF_PART(cols) - 1;
    const uint col = own_col <= last_col ? own_col : 0;
#if PACKED
    __global const uint *b = OF_PART(B);
    const int scales_at = OF_PART(scales_at), zeros_at = OF_PART(zeros_at);
#else
    __global const B_TYPE *b = OF_PART(B);
#endif
    // A step past the end reads the last one again and is dropped, so that no load waits for a branch.
#define AT_MOST(step, last) (DEPTH % CHUNK == 0 && CHUNK_STEPS % (AT_ONCE * SLICES) == 0 ? (step) : LEAST(step, last))
#define OWN_STEP(batch) (((batch) * AT_ONCE + turn) * SLICES + slice)
#define FETCH(first, batch) { const uint step = AT_MOST((uint)(first) / STEP + OWN_STEP(batch), STEPS - 1); FETCH_STEP(fetched[turn], step); }
    PREFETCH_CONSTANTS(me)
    uint4 fetched[AT_ONCE][HELD];
    EACH_TURN FETCH(0, 0)
    AWAIT_INPUTS();

    float statistics[STAGES + 1];
#if STAGES
    UNROLL for (int round = 0; round < STAGES; round++) {
        float result = share_of_stage(ARGUMENTS, 0, round, me, GROUP_SIZE, statistics);
#if SUB_GROUP > 1
        UNROLL for (int mask = BAND / 2; mask > 0; mask /= 2) result = combine(round, result, from_lane_xor(result, mask));
#elif BAND > 1
        ((__local float *)shares)[me] = result;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me % BAND == 0) {
            __local const float4 *band = (__local const float4 *)((__local const float *)shares + me);
            float4 quad = band[0];
            UNROLL for (int other = 1; other < BAND / 4; other++) quad = combine_vectors(round, quad, band[other]);
            result = combine_lanes(round, quad);
        }
#endif
        if (me % BAND == 0) shared->bands[round][me / BAND] = result;
        barrier(CLK_LOCAL_MEM_FENCE);
        result = shared->bands[round][0];
        UNROLL_UNLESS_TIGHT for (int other = 1; other < GROUP_SIZE / BAND; other++) result = combine(round, result, shared->bands[round][other]);
        statistics[round] = result;
    }
#endif

    float4 sums = 0.0f;
    NO_UNROLL for (int first = 0; first < DEPTH; first += CHUNK) {
        if (DEPTH > CHUNK) barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL_BY(4) for (int pass = 0; pass < (CHUNK_VECTORS + GROUP_SIZE - 1) / GROUP_SIZE; pass++) {
            const int at = pass * GROUP_SIZE + me;
            if (CHUNK_VECTORS % GROUP_SIZE == 0 || at < CHUNK_VECTORS) row[at] = vector_of_row(ARGUMENTS, first + ROW_LEVELS * at, statistics);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        NO_UNROLL for (int batch = 0; batch < BATCHES; batch++) {
            const int is_last = batch == BATCHES - 1;
            EACH_TURN {
                const int within = AT_MOST(OWN_STEP(batch), CHUNK_STEPS - 1);
                __local const float4 *levels = row + within * (STEP / ROW_LEVELS);
                float4 part = 0.0f;
                ADD_STEP(part, fetched[turn], levels);
                sums += CHUNK_STEPS % (AT_ONCE * SLICES) == 0 || OWN_STEP(batch) == within ? part : 0.0f;
                if (!is_last || first + CHUNK < DEPTH) FETCH(is_last ? first + CHUNK : first, is_last ? 0 : batch + 1)
            }
        }
    }
    sums *= 1.0f / UNIT;

#if SUB_GROUP > 1
    UNROLL for (int mask = TEAM_BAND / 2; mask >= QUADS; mask /= 2) sums += QUAD_FROM_LANE_XOR(sums, mask);
#elif SLICES > 1
    shares[me] = sums;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (me % TEAM_BAND < QUADS) {
        UNROLL_UNLESS_TIGHT for (int other = QUADS; other < TEAM_BAND; other += QUADS) sums += shares[me + other];
    }
#endif
#if TEAM > TEAM_BAND
    if (me % TEAM_BAND < QUADS) shares[me] = sums;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice == 0) {
        UNROLL_UNLESS_TIGHT for (int other = TEAM_BAND; other < TEAM; other += TEAM_BAND) sums += shares[me + other];
    }
#endif
    if (slice == 0 && wanted == tile) finish_columns(ARGUMENTS, 0, tile, own_col, sums);
}
