// A work-item owns `span` slots. It goes through all the updates in order, and applies those that are its own.
// A slot outside the output has failed its check already.
#define BATCH 256
#if SINGLE_COLUMN
#define COLUMNS 1
#else
#define COLUMNS inner
#endif

KERNEL(scatter_serial) {
    UNPACK_ARGUMENTS();
    const int first = GLOBAL_ID * span, owned = LEAST(span, slots - first);
    __global SCALAR *const totals = TOTALS_POINTER;
    for (int slot = first; slot < first + owned; slot++)
        for (int col = 0; col < COLUMNS; col++) totals[slot * COLUMNS + col] = input(ARGUMENTS, slot, col);
    for (int start = 0; start < updates; start += BATCH) {
        // Picking them out first leaves no branch to mispredict, so that many cache misses overlap.
        int chosen[BATCH], found = 0;
        for (int at = start; at < LEAST(start + BATCH, updates); at++) {
            chosen[found] = at;
            found += (uint)slot_at(ARGUMENTS, at) - (uint)first < (uint)owned;
        }
        for (int at = 0; at < found; at++) {
            __global SCALAR *const row = totals + slot_at(ARGUMENTS, chosen[at]) * COLUMNS;
            for (int col = 0; col < COLUMNS; col++) {
                const SCALAR total = row[col];
                row[col] = combine(ARGUMENTS, 0, update(ARGUMENTS, chosen[at], col), &total);
            }
        }
    }
#if !IN_PLACE
    for (int slot = first; slot < first + owned; slot++)
        for (int col = 0; col < COLUMNS; col++) epilogue(ARGUMENTS, slot, col, totals[slot * COLUMNS + col]);
#endif
}
