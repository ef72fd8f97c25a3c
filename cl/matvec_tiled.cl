// The product of one row for GPUs. A group computes the row into local memory, CHUNK elements at a time.
// Each of its teams takes a tile: a work-item has four columns, and every SLICES'th step of STEP levels.
#define QUADS (TILE_COLS / 4)
#define TEAM (QUADS * SLICES)
#define STEPS ((DEPTH + STEP - 1) / STEP)
#define TURNS ((CHUNK / STEP + SLICES - 1) / SLICES)
#define FAN_IN(count) ((count) > 16 ? 16 : (count) > 8 ? 4 : 1)  // of a sum's first round through local memory

#if PACKED
#define SOURCE(step, word) (b.words + (col / PANEL * (PACKED_DEPTH / PER_WORD) + (step) * (STEP / PER_WORD) + (word)) * PANEL + col % PANEL)
#elif PANEL == 1
#define SOURCE(step, next) (b + LEAST(col + (next), OF_PART(cols) - 1) * PACKED_DEPTH + (step) * STEP)
#else
#define SOURCE(step, level) (b + (col / PANEL * PACKED_DEPTH + (step) * STEP + (level)) * PANEL + col % PANEL)
#endif

// NVIDIA multiplies subnormal numbers at full speed, and a code that is merely masked reads as one. The row
// makes up for its place in the word. That is exact while the row's elements lie between 2^-57 and 2^47.
#if PACKED && !TABLE && defined(__NV_CL_C_VERSION)
#define PLACE(index) ((index) % PER_WORD * BITS % 24)
#define FACTOR(index) as_float((127 + 80 - PLACE(index)) << 23)
#define CODES(words, index) as_float4(((index) * BITS < 24 ? (words) : (words) >> 24) & ((1u << BITS) - 1) << PLACE(index))
#define LESS_ZEROS(part, zeros, total) ((part) * 0x1p69f - (zeros) * (total))
#else
#define FACTOR(index) 1.0f
#define CODES(words, index) raised_codes(words, index)
#define LESS_ZEROS(part, zeros, total) (TABLE ? (part) : (part) - ((zeros) + RAISE) * (total))
#endif

typedef struct { float4 row[CHUNK / 4], shares[GROUP_SIZE]; } Shared;

KERNEL(GROUP_SIZE) void matvec_tiled(PARAMETERS) {
    LOCAL_MEMORY(shared);
    __local float4 *row = shared->row, *shares = shared->shares;
    const int me = get_local_id(0), slice = me % TEAM / QUADS;
    // Spare teams repeat the last tile, because they must reach the barriers.
    const int wanted = get_group_id(0) * (GROUP_SIZE / TEAM) + me / TEAM, tile = LEAST(wanted, tiles - 1);
    const int own_col = (tile - OF_PART(first_tile)) * TILE_COLS + me % QUADS * 4;
    const uint col = own_col < OF_PART(cols) ? own_col : 0;
#if PACKED
    const Packed b = {OF_PART(B), OF_PART(scales_at), OF_PART(zeros_at)};
#else
    __global const B_TYPE *b = OF_PART(B);
#endif
#if CHAINED  // The first weights travel while the group waits, a cache line for each work-item at a time.
#define FETCH_AHEAD(from, bytes) \
    UNROLL for (int line = 0; line < (bytes); line += 128 * TEAM) \
        if (line + me % TEAM * 128 < (bytes)) PREFETCH((__global const char *)(from) + line + me % TEAM * 128);
#if PACKED
    FETCH_AHEAD(b.words + col / PANEL * PACKED_DEPTH / PER_WORD * PANEL, LEAST(DEPTH * BITS / 8 * PANEL, PREFETCHED * TEAM))
    FETCH_AHEAD(b.words + b.scales_at + (col / PANEL * (PACKED_DEPTH / SCALE_BLOCK) * PANEL >> HALF_SCALES),
                PACKED_DEPTH / SCALE_BLOCK * PANEL * 4 >> HALF_SCALES)
#elif PANEL == 1
    UNROLL for (int next = 0; next < 4; next++) FETCH_AHEAD(SOURCE(0, next), LEAST(DEPTH * WEIGHT_BYTES, PREFETCHED * TEAM / 4))
#endif
#endif
    AWAIT_INPUTS();

    float statistics[STAGES + 1];
#if STAGES
    __local float *scalars = (__local float *)shares;
    UNROLL for (int stage = 0; stage < STAGES; stage++) {
        float result = scalars[me] = share_of_stage(ARGUMENTS, stage, me, GROUP_SIZE, statistics);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < FAN_IN(GROUP_SIZE)) {
            UNROLL for (int other = FAN_IN(GROUP_SIZE); other < GROUP_SIZE; other += FAN_IN(GROUP_SIZE))
                result = combine(stage, result, scalars[me + other]);
            scalars[GROUP_SIZE + me] = result;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        result = scalars[GROUP_SIZE];
        UNROLL for (int other = 1; other < FAN_IN(GROUP_SIZE); other++) result = combine(stage, result, scalars[GROUP_SIZE + other]);
        statistics[stage] = result;
    }
#endif

    float4 sums = 0.0f;
    NO_UNROLL for (int first = 0; first < DEPTH; first += CHUNK) {
        if (DEPTH > CHUNK) barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL_BY(4) for (int pass = 0; pass < (CHUNK / 4 + GROUP_SIZE - 1) / GROUP_SIZE; pass++) {
            const int quad = pass * GROUP_SIZE + me;
            if (CHUNK / 4 % GROUP_SIZE == 0 || quad < CHUNK / 4)
                row[quad] = row_at(ARGUMENTS, first + 4 * quad, statistics) *
                            (float4)(FACTOR(4 * quad), FACTOR(4 * quad + 1), FACTOR(4 * quad + 2), FACTOR(4 * quad + 3));
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL_BY(AT_ONCE) for (int turn = 0; turn < TURNS; turn++) {
            // A step past the end reads the last one again and is dropped, so that no load waits for a branch.
            const int own_step = turn * SLICES + slice, within = LEAST(own_step, CHUNK / STEP - 1);
            const uint step = LEAST(first / STEP + within, STEPS - 1);
            float a[STEP];
            UNROLL for (int at = 0; at < STEP; at += 4) vstore4(row[(within * STEP + at) / 4], 0, a + at);
            float4 part = 0.0f;
#if PACKED
            const uint block = (col / PANEL * (PACKED_DEPTH / SCALE_BLOCK) + step / (SCALE_BLOCK / STEP)) * PANEL + col % PANEL;
            float total = 0.0f;
            UNROLL for (int word = 0; word < STEP / PER_WORD; word++) {
                const uint4 codes = WORDS_AT(SOURCE(step, word));
                UNROLL for (int index = 0; index < PER_WORD; index++) {
                    part += a[word * PER_WORD + index] * CODES(codes, index);
                    total += a[word * PER_WORD + index] * (1.0f / FACTOR(index));
                }
            }
            part = LESS_ZEROS(part, zeros_of(b, block), total) * scales_of(b, block);
#elif PANEL == 1
            float columns[4];
            UNROLL for (int next = 0; next < 4; next++) {
                float weights[STEP];
                vstore8(LOAD_EIGHT(SOURCE(step, next)), 0, weights);
                columns[next] = 0.0f;
                UNROLL for (int level = 0; level < STEP; level++) columns[next] += a[level] * weights[level];
            }
            part = vload4(0, columns);
#else
            UNROLL for (int level = 0; level < STEP; level++) part += a[level] * LOAD_B(SOURCE(step, level));
#endif
            sums += CHUNK / STEP % SLICES == 0 || own_step == within ? part : 0.0f;
        }
    }

#if SLICES > 1
    shares[me] = sums;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice < FAN_IN(SLICES)) {
        UNROLL for (int other = FAN_IN(SLICES); other < SLICES; other += FAN_IN(SLICES)) sums += shares[me + other * QUADS];
        shares[me] = sums;
    }
    if (FAN_IN(SLICES) > 1) barrier(CLK_LOCAL_MEM_FENCE);
    if (slice == 0) {
        UNROLL for (int other = 1; other < FAN_IN(SLICES); other++) sums += shares[me + other * QUADS];
    }
#endif
    if (slice == 0 && wanted == tile) finish_columns(ARGUMENTS, tile, own_col, sums);
}
