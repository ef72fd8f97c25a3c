// Evaluates the layer's expression. An item is LANES neighbours in a row; a work-item takes `span` items.
KERNEL(GROUP_SIZE) void map(PARAMETERS) {
    int item = get_global_id(0) * span;
    const int end = LEAST(item + span, items);
    int row = (uint)item / (uint)row_items;
    int first = item - row * row_items;
#if DEVICE_IS_CPU
    for (; item < end; row++, first = 0) {
        const int count = LEAST(row_items - first, end - item);
        for (int at = first; at < first + count; at++) epilogue(ARGUMENTS, row, at * LANES);
        item += count;
    }
#else
    if (item < end) epilogue(ARGUMENTS, row, first * LANES);
#endif
}
