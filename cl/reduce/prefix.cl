// Running totals. An item is one block of one sequence, and a work-item takes `span` items.
KERNEL(prefix) {
    UNPACK_ARGUMENTS();
    const int first = GLOBAL_ID * span;
    for (int item = first; item < LEAST(first + span, items); item++) {
        const int col = item % inner, start = item / inner % blocks * block, outer = item / inner / blocks;
        SCALAR total = 0;
        for (int step = start; step < LEAST(start + block, length); step++) {
            const SCALAR next = input(ARGUMENTS, outer, step, col);
            total = step == start ? next : combine(ARGUMENTS, 0, next, &total);
            epilogue(ARGUMENTS, outer * length + step, col, total);
        }
    }
}
