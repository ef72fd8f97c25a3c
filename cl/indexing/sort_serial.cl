// The indices of the `keep` lowest keys of each row, in stable order. A work-item takes `span` whole rows, and
// has two lists of keys and indices, each with room for a row. No step is slow on sorted or constant data.
#define DIGITS 256
#define FEW_KEPT 16
#define SHORT_LIST 40
#define DIGIT(key, low, shift) (int)(((DISTANCE)(key) - (DISTANCE)(low)) >> (shift) & (DIGITS - 1))
#define SWAP(type, a, b) { __global type *const other = a; a = b; b = other; }

// Keeps the `wanted` lowest of a list, sorted.
INLINE void insertion_sort(__global KEY *keys, __global int *indices, int size, int wanted) {
    for (int at = 1; at < size; at++) {
        const KEY key = keys[at];
        int place = LEAST(at, wanted);
        if (key >= keys[place - 1] && at >= wanted) continue;
        const int index = indices[at];
        for (place = LEAST(at, wanted - 1); place > 0 && key < keys[place - 1]; place--) {
            keys[place] = keys[place - 1];
            indices[place] = indices[place - 1];
        }
        keys[place] = key;
        indices[place] = index;
    }
}

// How far the highest key is from the lowest.
INLINE DISTANCE key_range(__global const KEY *keys, int size, KEY *lowest) {
    KEY low = keys[0], high = low;
    for (int at = 1; at < size; at++) {
        low = LEAST(low, keys[at]);
        high = MOST(high, keys[at]);
    }
    *lowest = low;
    return (DISTANCE)high - (DISTANCE)low;
}

INLINE void count_digits(__global const KEY *keys, int size, KEY low, int shift, int *counts) {
    for (int digit = 0; digit < DIGITS; digit++) counts[digit] = 0;
    for (int at = 0; at < size; at++) counts[DIGIT(keys[at], low, shift)]++;
}

// Keeps the `wanted` lowest of a list, in their order. The last key to keep is found a digit at a time.
INLINE void radix_select(__global KEY *keys, __global int *indices, __global KEY *spare, int size, int wanted) {
    __global const KEY *rivals = keys;
    int remaining = size, ties = wanted, counts[DIGITS];
    KEY bound;
    for (DISTANCE range; (range = key_range(rivals, remaining, &bound)) != 0; rivals = spare) {
        int shift = 0, digit = 0, found = 0;
        while (range >> shift >= DIGITS) shift++;
        count_digits(rivals, remaining, bound, shift, counts);
        while (counts[digit] < ties) ties -= counts[digit++];
        for (int at = 0; at < remaining; at++) {
            const KEY key = rivals[at];
            spare[found] = key;
            found += DIGIT(key, bound, shift) == digit;
        }
        remaining = found;
    }
    for (int at = 0, kept = 0; kept < wanted; at++) {
        const KEY key = keys[at];
        keys[kept] = key;
        indices[kept] = indices[at];
        kept += (key < bound) | ((key == bound) & (ties > 0));
        ties -= key == bound;
    }
}

// Returns whichever list of indices holds the result.
INLINE __global int *radix_sort(
    __global KEY *keys, __global int *indices, __global KEY *spare_keys, __global int *spare_indices, int size
) {
    int rising = 1, places[DIGITS];
    while (rising < size && keys[rising - 1] <= keys[rising]) rising++;
    if (rising == size) return indices;
    KEY low;
    int shift = 0;
    for (DISTANCE range = key_range(keys, size, &low); range; range /= DIGITS, shift += 8) {
        count_digits(keys, size, low, shift, places);
        if (places[0] == size) continue;
        for (int digit = 0, total = 0; digit < DIGITS; digit++) {
            const int before = total;
            total += places[digit];
            places[digit] = before;
        }
        for (int at = 0; at < size; at++) {
            const KEY key = keys[at];
            const int place = places[DIGIT(key, low, shift)]++;
            spare_keys[place] = key;
            spare_indices[place] = indices[at];
        }
        SWAP(KEY, keys, spare_keys)
        SWAP(int, indices, spare_indices)
    }
    return indices;
}

// Either way, equal keys stay in order. Says whether the list is sorted too.
INLINE int keep_lowest(__global KEY *keys, __global int *indices, __global KEY *spare, int size, int wanted) {
    const int inserts = wanted <= FEW_KEPT || size <= SHORT_LIST;
    if (inserts) insertion_sort(keys, indices, size, wanted);
    else if (wanted < size) radix_select(keys, indices, spare, size, wanted);
    return inserts;
}

INLINE KEY block_minimum(PARAMETERS, int row, int start, int size) {
    KEYS low = keys_of(ARGUMENTS, row, start);
    for (int col = start + KEY_LANES; col < start + size; col += KEY_LANES) {
        const KEYS next = keys_of(ARGUMENTS, row, col);
        low = LEAST(low, next);
    }
#if KEY_LANES == 16
    // Lane by lane, since Oclgrind 21.10 takes lane 11 of a swizzle for uninitialised.
    const int8 upper = (int8)(low.s8, low.s9, low.sa, low.sb, low.sc, low.sd, low.se, low.sf);
    const int8 eight = LEAST(low.lo, upper);
    const int4 four = LEAST(eight.lo, eight.hi);
    const int2 two = LEAST(four.lo, four.hi);
    return LEAST(two.x, two.y);
#else
    return low;
#endif
}

// Appends the keys of a stretch of the row that do not exceed `bound`, and returns the list's new size.
INLINE int append(PARAMETERS, int row, int start, int end, KEY bound, __global KEY *keys, __global int *indices, int size) {
    for (int col = start; col < end; col++) {
        const KEY key = key_of(ARGUMENTS, row, col);
        keys[size] = key;
        indices[size] = col;
        size += key <= bound;
    }
    return size;
}

KERNEL(sort_serial) {
    UNPACK_ARGUMENTS();
    const int own = GLOBAL_ID, first = own * span;
    __global KEY *const keys = KEYS_POINTER + own * length, *const spare_keys = SPARE_KEYS_POINTER + own * length;
    __global int *const indices = INDICES_POINTER + own * length;
    __global KEY *const minima = MINIMA_POINTER + own * (length / LEAST_BLOCK);
    // The result lies within the `keep` blocks that have the lowest minima, and the rest after the last block.
    int block = LEAST_BLOCK;
    while (length / keep / block >= 2 * block) block *= 2;
    const int blocks = length / block / 2 >= keep ? length / block : 0;
    for (int row = first; row < LEAST(first + span, items); row++) {
        KEY bound = HIGHEST_KEY;
        int size = 0;
        if (blocks) {
            for (int at = 0; at < blocks; at++) {
                keys[at] = minima[at] = block_minimum(ARGUMENTS, row, at * block, block);
                indices[at] = at;
            }
            keep_lowest(keys, indices, spare_keys, blocks, keep);
            int last = 0;
            for (int at = 1; at < keep; at++) last = keys[at] >= keys[last] ? at : last;
            bound = keys[last];
            last = indices[last];
            for (int at = 0; at < blocks; at++)
                if (minima[at] < bound || (minima[at] == bound && at <= last))
                    size = append(ARGUMENTS, row, at * block, (at + 1) * block, bound, keys, indices, size);
        }
        size = append(ARGUMENTS, row, blocks * block, length, bound, keys, indices, size);
        __global const int *sorted = indices;
        if (!keep_lowest(keys, indices, spare_keys, size, keep))
            sorted = radix_sort(keys, indices, spare_keys, SPARE_INDICES_POINTER + own * length, keep);
        for (int place = 0; place < keep; place++) epilogue(ARGUMENTS, row, place, sorted[place]);
    }
}
