// The product of one row for GPUs. A group computes the row into local memory, CHUNK elements at a time.
// Each of its teams takes a tile: a work-item has four columns, and every SLICES'th step of STEP levels.
// The weights of AT_ONCE steps are always on their way, the first of them while the row is computed.
#define QUADS (TILE_COLS / 4)
#define TEAM (QUADS * SLICES)
#define STEPS ((DEPTH + STEP - 1) / STEP)
#define CHUNK_STEPS (CHUNK / STEP)
#define BATCHES ((CHUNK_STEPS + AT_ONCE * SLICES - 1) / (AT_ONCE * SLICES))
#define EACH_TURN UNROLL for (int turn = 0; turn < AT_ONCE; turn++)

// Four floats or halves as they are stored. Converting them at once would wait for them.
#define STORED(is_half, from) ((is_half) ? (uint4)(*(__global const uint2 *)(from), 0, 0) : *(__global const uint4 *)(from))
#define FLOATS_OF(is_half, bits) ((is_half) ? halves_of((bits).xy) : as_float4(bits))

#if PACKED
#define SOURCE Packed
typedef struct { uint4 words[STEP / PER_WORD], scales; float4 zeros; } Fetched;

INLINE Fetched fetch(Packed b, uint col, int last_col, uint step) {
    Fetched result;
    const uint block = (col / PANEL * (PACKED_DEPTH / SCALE_BLOCK) + step / (SCALE_BLOCK / STEP)) * PANEL + col % PANEL;
    UNROLL for (int word = 0; word < STEP / PER_WORD; word++)
        result.words[word] = WORDS_AT(b.words + (col / PANEL * (PACKED_DEPTH / PER_WORD) + step * (STEP / PER_WORD) + word) * PANEL + col % PANEL);
    result.scales = STORED(HALF_SCALES, b.words + b.scales_at + (block >> HALF_SCALES));
    result.zeros = zeros_of(b, block);
    return result;
}

INLINE float4 products(Fetched weights, const float *a) {
    float4 part = 0.0f;
    UNROLL for (int level = 0; level < STEP; level++)
        part += a[level] * CENTRED(weights.words[level / PER_WORD], level % PER_WORD, weights.zeros, SMALL_UNIT);
    return part * FLOATS_OF(HALF_SCALES, weights.scales);
}
#else
#define SOURCE __global const B_TYPE *
#define IS_HALF (WEIGHT_BYTES == 2)
#define PIECES (PANEL == 1 && !IS_HALF ? 8 : 4)
typedef struct { uint4 pieces[PIECES]; } Fetched;

INLINE Fetched fetch(SOURCE b, uint col, int last_col, uint step) {
    Fetched result;
    UNROLL for (int at = 0; at < PIECES; at++)
        result.pieces[at] = PANEL == 1 ? STORED(false, b + LEAST(col + at % 4, last_col) * PACKED_DEPTH + step * STEP + at / 4 * 4)
                                       : STORED(IS_HALF, b + (col / PANEL * PACKED_DEPTH + step * STEP + at) * PANEL + col % PANEL);
    return result;
}

INLINE float4 products(Fetched weights, const float *a) {
    float4 part = 0.0f;
#if PANEL == 1
    float columns[4];
    UNROLL for (int at = 0; at < 4; at++) {
        const float4 near = FLOATS_OF(IS_HALF, weights.pieces[at]);
        const float4 far = IS_HALF ? halves_of(weights.pieces[at].zw) : as_float4(weights.pieces[PIECES - 4 + at]);
        columns[at] = a[0] * near.x + a[1] * near.y + a[2] * near.z + a[3] * near.w + a[4] * far.x + a[5] * far.y + a[6] * far.z + a[7] * far.w;
    }
    part = vload4(0, columns);
#else
    UNROLL for (int level = 0; level < STEP; level++) part += a[level] * FLOATS_OF(IS_HALF, weights.pieces[level]);
#endif
    return part;
}
#endif

// Sums are joined in two rounds: BAND work-items' first, through a warp's shuffles or else local memory.
#if WARP_SHUFFLES
#define BAND 32
#else
#define BAND LEAST(GROUP_SIZE, 16)
#endif
#define TEAM_BAND MOST(LEAST(BAND, TEAM), QUADS)

typedef struct { float4 row[CHUNK / 4], shares[GROUP_SIZE]; float bands[STAGES + 1][GROUP_SIZE / BAND]; } Shared;

FOUR_WAVES KERNEL(matvec_tiled) {
    UNPACK_ARGUMENTS();
    LOCAL_MEMORY(shared);
    __local float4 *row = shared->row, *shares = shared->shares;
    const int me = LOCAL_ID, slice = me % TEAM / QUADS;
    // Spare teams repeat the last tile, because they must reach the barriers.
    const int wanted = GROUP_ID * (GROUP_SIZE / TEAM) + me / TEAM, tile = LEAST(wanted, tiles - 1);
    const int own_col = (tile - OF_PART(first_tile)) * TILE_COLS + me % QUADS * 4, last_col = OF_PART(cols) - 1;
    const uint col = own_col <= last_col ? own_col : 0;
#if PACKED
    const Packed b = {OF_PART(B), OF_PART(scales_at), OF_PART(zeros_at)};
#else
    SOURCE b = OF_PART(B);
#endif
    // A step past the end reads the last one again and is dropped, so that no load waits for a branch.
#define OWN_STEP(batch) (((batch) * AT_ONCE + turn) * SLICES + slice)
#define FETCH(first, batch) fetch(b, col, last_col, LEAST((first) / STEP + OWN_STEP(batch), STEPS - 1))
    PREFETCH_CONSTANTS(me)
    Fetched fetched[AT_ONCE];
    EACH_TURN fetched[turn] = FETCH(0, 0);
    AWAIT_INPUTS();

    float statistics[STAGES + 1];
#if STAGES
    UNROLL for (int round = 0; round < STAGES; round++) {
        float result = share_of_stage(ARGUMENTS, round, me, GROUP_SIZE, statistics);
#if WARP_SHUFFLES
        UNROLL for (int mask = 16; mask > 0; mask /= 2) result = combine(round, result, from_lane_xor(result, mask));
#else
        ((__local float *)shares)[me] = result;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int other = 1; other < (me % BAND ? 0 : BAND); other++) result = combine(round, result, ((__local float *)shares)[me + other]);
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
        UNROLL_BY(4) for (int pass = 0; pass < (CHUNK / 4 + GROUP_SIZE - 1) / GROUP_SIZE; pass++) {
            const int quad = pass * GROUP_SIZE + me;
            if (CHUNK / 4 % GROUP_SIZE == 0 || quad < CHUNK / 4) row[quad] = row_at(ARGUMENTS, first + 4 * quad, statistics);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        NO_UNROLL for (int batch = 0; batch < BATCHES; batch++) {
            const int is_last = batch == BATCHES - 1;
            EACH_TURN {
                const int within = LEAST(OWN_STEP(batch), CHUNK_STEPS - 1);
                float a[STEP];
                UNROLL for (int at = 0; at < STEP; at += 4) vstore4(row[(within * STEP + at) / 4], 0, a + at);
                const float4 part = products(fetched[turn], a);
                sums += CHUNK_STEPS % (AT_ONCE * SLICES) == 0 || OWN_STEP(batch) == within ? part : 0.0f;
                if (!is_last || first + CHUNK < DEPTH) fetched[turn] = FETCH(is_last ? first + CHUNK : first, is_last ? 0 : batch + 1);
            }
        }
    }
#if PACKED
    sums *= 1.0f / SMALL_UNIT;
#endif

#if WARP_SHUFFLES
    UNROLL for (int mask = TEAM_BAND / 2; mask >= QUADS; mask /= 2)
        sums += (float4)(from_lane_xor(sums.x, mask), from_lane_xor(sums.y, mask), from_lane_xor(sums.z, mask), from_lane_xor(sums.w, mask));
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
    if (slice == 0 && wanted == tile) finish_columns(ARGUMENTS, tile, own_col, sums);
}
