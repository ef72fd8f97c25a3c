// Each channel's count, mean and sum of squared distances over a part of a picture, in one pass, by Welford's
// method. An item is LANES channels of one part, and TEAM work-items take turns at its pixels. They work relative to
// the part's first pixel, so that a large mean costs no digits.
#define GROUP_ITEMS (GROUP_SIZE / TEAM)
#define VECTOR WITH_LANES(float, LANES)
#define SHARE_OF(member) (float)((count - (member) + TEAM - 1) / TEAM)

typedef struct { VECTOR means[GROUP_SIZE], squares[GROUP_SIZE]; } Shared;

KERNEL(moments) {
    UNPACK_ARGUMENTS();
#if TEAM > 1
    LOCAL_MEMORY(shared);
#endif
    AWAIT_INPUTS();
    const int member = LOCAL_ID / GROUP_ITEMS;
    for (int turn = 0; turn < (DEVICE_IS_CPU ? span : 1); turn++) {
        const int item = (GROUP_ID * GROUP_ITEMS + LOCAL_ID % GROUP_ITEMS) * span + turn;
        const int own = LEAST(item, items - 1), row = (uint)own / (uint)row_items, col = (own - row * row_items) * LANES;
        const int image = (uint)row / (uint)parts, part = row - image * parts, first = part * part_pixels;
        const int count = item < items ? LEAST(part_pixels, pixels - first) : 0;
        const VECTOR origin = pixel_at(ARGUMENTS, image, first, col);
        VECTOR mean = 0.0f, squares = 0.0f;
        float seen = 0.0f;
        for (int at = member; at < count; at += AT_ONCE * TEAM) {
            VECTOR held[AT_ONCE];  // so that no load waits for a division
            UNROLL for (int i = 0; i < AT_ONCE; i++) held[i] = pixel_at(ARGUMENTS, image, first + LEAST(at + i * TEAM, count - 1), col);
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                if (at + i * TEAM >= count) break;
                const VECTOR next = held[i] - origin, gap = next - mean;
                seen += 1.0f;
                mean += gap * (1.0f / seen);
                squares += gap * (next - mean);
            }
        }
#if TEAM > 1
        shared->means[LOCAL_ID] = mean, shared->squares[LOCAL_ID] = squares;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int other = 1; member == 0 && other < LEAST(TEAM, count); other++) {
            const VECTOR gap = shared->means[LOCAL_ID + other * GROUP_ITEMS] - mean;
            const float weight = SHARE_OF(other) / (seen + SHARE_OF(other));
            squares += shared->squares[LOCAL_ID + other * GROUP_ITEMS] + gap * gap * (seen * weight);
            mean += gap * weight;
            seen += SHARE_OF(other);
        }
#endif
        if (member == 0 && item < items) {
            const int start = (image * channels + col) * parts + part;
            mean += origin;
#define STORE_LANE(lane, name) \
    if (col + lane < channels) { \
        STORE_PARTS(start + lane * parts, seen); \
        STORE_PARTS(start + lane * parts + plane, mean.name); \
        STORE_PARTS(start + lane * parts + 2 * plane, squares.name); \
    }
            STORE_LANES
        }
    }
}
