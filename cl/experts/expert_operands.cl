// The operands of every kernel for experts. A route is one of a row's CHOSEN slots: row * CHOSEN + slot.
// Each expert's COLS columns lie in PANELS panels, as for any product. A step is STEP levels of B_LANES columns.
#define VECTOR WITH_LANES(float, B_LANES)
#define STEPS ((DEPTH + STEP - 1) / STEP)
#define EXPERT_OF(route) ROUTES_POINTER[(route) / CHOSEN * ROUTES_PITCH + (route) % CHOSEN]
#define SHARE_OF(route) as_float(ROUTES_POINTER[(route) / CHOSEN * ROUTES_PITCH + CHOSEN + (route) % CHOSEN])
#define ROW_OF_A(route) (a_offset + (route) / CHOSEN * a_row_stride + (route) % CHOSEN * a_slot_stride)
// Zero beyond the depth, where packed weights hold anything.
#define QUAD_OF_A(start, level) ((level) < DEPTH ? LOAD_A((start) + (level)) : (float4)0.0f)
#define SUMMED (IS_SUMMED ? CHOSEN : 1)  // routes in a row of the output
// Where a column starts, in a section that holds `levels` for each.
#define COLUMN(expert, col, levels) (((uint)(expert) * PANELS + (uint)(col) / PANEL) * ((levels) * PANEL) + (uint)(col) % PANEL)

// A GPU holds halves as they are stored, since converting them at once would wait for them.
#if B_LANES == 4 && (PACKED ? HALF_SCALES : WEIGHT_BYTES == 2)
#define HELD uint2
#define FLOATS_HELD(held) halves_of(held)
#define SCALES_AT(at) (*(__global const uint2 *)(B_POINTER + scales_at + (at) / 2))
#define WEIGHTS_AT(at) (*(__global const uint2 *)(B_POINTER + (at)))
#else
#define HELD VECTOR
#define FLOATS_HELD(held) (held)
#define SCALES_AT(at) scales_from(B_POINTER + scales_at, at)
#define WEIGHTS_AT(at) LOAD_B(at)
#endif

#if PACKED
#define PACKED_B ((Packed){B_POINTER, scales_at, zeros_at})
#define WORDS_OF(expert, col, step) (B_POINTER + (COLUMN(expert, col, PACKED_DEPTH / STEP) + (step) * PANEL))
#define BLOCK_OF(expert, col, step) (COLUMN(expert, col, PACKED_DEPTH / SCALE_BLOCK) + (step) / (SCALE_BLOCK / STEP) * PANEL)
typedef struct { WORDS words; HELD scales; VECTOR zeros; } Step;

INLINE Step step_of(PARAMETERS, int expert, int col, uint step) {
    const uint block = BLOCK_OF(expert, col, step);
    const Step result = {WORDS_AT(WORDS_OF(expert, col, step)), SCALES_AT(block), zeros_from(B_POINTER + zeros_at, block)};
    return result;
}
#define UNIT SMALL_UNIT
#define UNSCALED(step, level, unit) CENTRED((step).words, level, (step).zeros, unit)
#define SCALES(step) FLOATS_HELD((step).scales)
#else
typedef struct { HELD levels[STEP]; } Step;

INLINE Step step_of(PARAMETERS, int expert, int col, uint step) {
    Step result;
    UNROLL for (int level = 0; level < STEP; level++)
        result.levels[level] = WEIGHTS_AT(COLUMN(expert, col, PACKED_DEPTH) + (step * STEP + level) * PANEL);
    return result;
}
#define UNIT 1.0f
#define UNSCALED(step, level, unit) FLOATS_HELD((step).levels[level])
#define SCALES(step) 1.0f
#endif

#if HAS_BIAS
#define BIAS(expert, col) ((col) < COLS ? bias_of(ARGUMENTS, expert, col) : (VECTOR)0.0f)
#else
#define BIAS(expert, col) (VECTOR)0.0f
#endif

#if B_LANES == 16
#define EVEN_LANES(v) v.s0, v.s2, v.s4, v.s6, v.s8, v.sa, v.sc, v.se
#define ODD_LANES(v) v.s1, v.s3, v.s5, v.s7, v.s9, v.sb, v.sd, v.sf
#define VECTORS (PANEL / 16)
#define EACH_VECTOR UNROLL for (int j = 0; j < VECTORS; j++)

INLINE void finish_panel(PARAMETERS, int row, int left, const float16 *sums) {
    NO_UNROLL for (int j = 0; j < VECTORS && left + 16 * j < COLS; j += 1 + IS_GATED) {
#if IS_GATED
        const float16 near = sums[j], far = sums[j + 1];
        const float16 pair[2] = {(float16)(EVEN_LANES(near), EVEN_LANES(far)), (float16)(ODD_LANES(near), ODD_LANES(far))};
        epilogue(ARGUMENTS, row, left / 2 + 8 * j, gate(ARGUMENTS, 0, pair));
#else
        epilogue(ARGUMENTS, row, left + 16 * j, sums[j]);
#endif
    }
}
#else
INLINE void finish_quad(PARAMETERS, int row, int col, float4 sums) {
#if IS_GATED
    const float near[2] = {sums.x, sums.y}, far[2] = {sums.z, sums.w};
    if (col < COLS) epilogue(ARGUMENTS, row, col / 2, gate(ARGUMENTS, 0, near));
    if (col + 2 < COLS) epilogue(ARGUMENTS, row, col / 2 + 1, gate(ARGUMENTS, 0, far));
#else
    if (col < COLS) epilogue(ARGUMENTS, row, col, sums);
#endif
}
#endif
