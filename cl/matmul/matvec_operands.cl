// The operands of both kernels for one row, or a few. A row's DEPTH elements come from `element_of_row`, after STAGES
// reductions over it. The weights are one or more parts, each packed as for any product.
// A tile is TILE_COLS columns of a part, and OF_PART picks a setting of the part that `tile` lies in.
#define ROW_VECTORS ((DEPTH + LANES - 1) / LANES)
#define IN_ROW(col) (WITH_LANES(LANE_NUMBERS, LANES) < DEPTH - (col))

// Zero beyond the depth, where packed weights hold anything.
INLINE VECTOR row_at(PARAMETERS, int row, int col, const float *statistics) {
    if (col >= DEPTH) return 0.0f;
    const VECTOR elements = element_of_row(ARGUMENTS, row, col, statistics);
    return DEPTH % LANES ? (IN_ROW(col) ? elements : 0.0f) : elements;
}

#if STAGES
// One work-item's share of a reduction: every `stride`th vector from `first` on.
INLINE float share_of_stage(PARAMETERS, int row, int stage, int first, int stride, const float *statistics) {
    VECTOR total = neutral(stage);
    for (int col = first * LANES; col < DEPTH; col += stride * LANES) {
        const VECTOR next = term(ARGUMENTS, stage, row, col, statistics);
        total = combine_vectors(stage, total, DEPTH % LANES ? (IN_ROW(col) ? next : neutral(stage)) : next);
    }
    return combine_lanes(stage, total);
}
#endif

// Between two parts the output has up to 15 spare columns, which get zeros.
INLINE void finish_columns(PARAMETERS, int row, int tile, int col, VECTOR sums) {
    const VECTOR kept = WITH_LANES(LANE_NUMBERS, LANES) < OF_PART(cols) - col ? sums : 0.0f;
    if (col < OF_PART(width)) epilogue(ARGUMENTS, row, OF_PART(start) + col, kept);
}
