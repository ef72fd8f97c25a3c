// Each channel's count, mean and sum of squared distances over a part of a picture, in one pass, by Welford's
// method. An item is LANES channels of one part, and TEAM work-items take turns at its pixels. They work relative to
// the part's first pixel, so that a large mean costs no digits.
#define GROUP_ITEMS (GROUP_SIZE / TEAM)
#define VECTOR WITH_LANES(float, LANES)
#define EACH_MEMBER UNROLL for (int other = 0; other < TEAM; other++)
#define LANE_OF_MEMBER(name, member) ((GROUP_SPACE const float *)(shared->name + (member) * GROUP_ITEMS + place))[lane]

typedef struct { VECTOR means[GROUP_SIZE], squares[GROUP_SIZE], origins[GROUP_ITEMS]; float counts[GROUP_SIZE]; } Shared;

KERNEL(moments) {
    UNPACK_ARGUMENTS();
    GROUP_MEMORY(shared);
    AWAIT_INPUTS();
    const int member = LOCAL_ID / GROUP_ITEMS, place = LOCAL_ID % GROUP_ITEMS;
    for (int turn = 0; turn < (DEVICE_IS_CPU ? span : 1); turn++) {
        const int item = (GROUP_ID * GROUP_ITEMS + place) * span + turn;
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
        shared->means[LOCAL_ID] = mean, shared->squares[LOCAL_ID] = squares, shared->counts[LOCAL_ID] = seen;
        if (member == 0) shared->origins[place] = origin;
        MEET();
        // The members take turns at the lanes, and join the whole team's results for those.
        NO_UNROLL for (int lane = member; lane < LEAST(LANES, channels - col) && count; lane += TEAM) {
            float total = 0.0f, spread = 0.0f;
            EACH_MEMBER total += shared->counts[other * GROUP_ITEMS + place] * LANE_OF_MEMBER(means, other);
            const float centre = total / count;
            EACH_MEMBER {
                const float gap = LANE_OF_MEMBER(means, other) - centre;
                spread += LANE_OF_MEMBER(squares, other) + shared->counts[other * GROUP_ITEMS + place] * gap * gap;
            }
            const int at = (image * channels + col + lane) * parts + part;
            STORE_PARTS(at, (float)count);
            STORE_PARTS(at + plane, LANE_OF_MEMBER(origins, 0) + centre);
            STORE_PARTS(at + 2 * plane, spread);
        }
    }
}
