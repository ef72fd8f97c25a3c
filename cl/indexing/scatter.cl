// Each output element finds its updates among the sorted targets, and combines them in order.
INLINE int first_update(PARAMETERS, int slot) {
    int low = 0, high = updates;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        const int precedes = target_at(ARGUMENTS, middle) < slot;
        low = precedes ? middle + 1 : low;
        high = precedes ? high : middle;
    }
    return low;
}

KERNEL(scatter) {
    UNPACK_ARGUMENTS();
    int item = GLOBAL_ID * span;
    const int end = LEAST(item + span, items);
    if (item >= end) return;
    int slot = item / inner, col = item % inner;
    for (int first = first_update(ARGUMENTS, slot); item < end; slot++, col = 0) {
        int past = first;
        while (past < updates && target_at(ARGUMENTS, past) == slot) past++;
        for (; col < inner && item < end; col++, item++) {
            SCALAR total = input(ARGUMENTS, slot, col);
            for (int at = first; at < past; at++)
                total = combine(ARGUMENTS, 0, update(ARGUMENTS, index_at(ARGUMENTS, at), col), &total);
            epilogue(ARGUMENTS, slot, col, total);
        }
        first = past;
    }
}
