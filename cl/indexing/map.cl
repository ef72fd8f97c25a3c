// Evaluates the layer's expression. An item is `lanes` neighbours in a row; a work-item takes `span` items.
// Independent layers may share a launch: MAPS gives each its own groups, and its own `suffix` to every name.
#if ROWS_ARE_TEXELS
#define MAP_ITEMS(suffix, lanes) NO_UNROLL for (; item < end; item++) epilogue##suffix(ARGUMENTS, item, 0);
#elif DEVICE_IS_CPU
#define MAP_ITEMS(suffix, lanes) \
    for (; item < end; row++, first = 0) { \
        const int count = LEAST(row_items##suffix - first, end - item); \
        for (int at = first; at < first + count; at++) epilogue##suffix(ARGUMENTS, row, at * lanes); \
        item += count; \
    }
#else
#define MAP_ITEMS(suffix, lanes) if (item < end) epilogue##suffix(ARGUMENTS, row, first * lanes);
#endif

#define MAP(suffix, lanes, first_group) { \
    int item = ((int)GLOBAL_ID - (first_group) * GROUP_SIZE) * span##suffix; \
    const int end = LEAST(item + span##suffix, items##suffix); \
    int row = (uint)item / (uint)row_items##suffix; \
    int first = item - row * row_items##suffix; \
    MAP_ITEMS(suffix, lanes) \
}

KERNEL(map) {
    UNPACK_ARGUMENTS();
    AWAIT_INPUTS();
    MAPS
}
