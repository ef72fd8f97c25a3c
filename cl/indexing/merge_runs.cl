// One pass of a merge sort of indices. An item is one index: its place in the merged span is the number
// of indices that precede it, found by a binary search of each other run.
KERNEL(merge_runs) {
    UNPACK_ARGUMENTS();
    const int first = GLOBAL_ID * span;
    for (int item = first; item < LEAST(first + span, items); item++) {
        const int row = item / width, at = item % width;
        const int own_index = index_at(ARGUMENTS, row, at);
        const KEY own_key = key_of(ARGUMENTS, row, own_index);
        const int start = at - at % merged, end = start + LEAST(merged, width - start);
        int place = at % run;
        for (int other = start; other < end && place < keep; other += LEAST(run, end - other)) {
            if (other == at - at % run) continue;
            int low = 0, high = LEAST(run, end - other);
            while (low < high) {
                const int middle = low + (high - low) / 2;
                const int index = index_at(ARGUMENTS, row, other + middle);
                const KEY key = key_of(ARGUMENTS, row, index);
                const int precedes = (key < own_key) | ((key == own_key) & (index < own_index));
                low = precedes ? middle + 1 : low;
                high = precedes ? high : middle;
            }
            place += low;
        }
        if (place < keep) epilogue(ARGUMENTS, row, at / merged * keep + place, own_index);
    }
}
