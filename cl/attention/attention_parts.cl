// Partial results of attention, for HEADS heads. Each head's has its sums, and then its top and total.
#define VALUE_QUADS (VALUE_SIZE / 4)
#define JOINED_AT_ONCE (FEW_REGISTERS ? 2 : 8)
#define PITCH (VALUE_QUADS + 1)

// Joins a quad of head `h` from `count` of them into `sum`, `highest` and `whole`, in a fixed order.
#define JOIN(from, count, load) \
    float4 sum = 0.0f; \
    float whole = 0.0f, highest = -INFINITY; \
    NO_UNROLL for (int base = 0; base < (count); base += JOINED_AT_ONCE) { \
        float4 theirs[JOINED_AT_ONCE], scales[JOINED_AT_ONCE]; \
        UNROLL for (int i = 0; i < JOINED_AT_ONCE; i++) { \
            const int place = (LEAST(base + i, (count) - 1) * HEADS + h) * PITCH; \
            theirs[i] = load((from) + place + quad), scales[i] = load((from) + place + VALUE_QUADS); \
        } \
        float new_top = highest; \
        UNROLL for (int i = 0; i < JOINED_AT_ONCE; i++) new_top = fmax(new_top, scales[i].x); \
        const float shift = SAFE_MAXIMUM(new_top), decay = softmax_exp(highest - shift); \
        highest = new_top, sum *= decay, whole *= decay; \
        UNROLL for (int i = 0; i < JOINED_AT_ONCE; i++) { \
            const float weight = base + i < (count) ? softmax_exp(scales[i].x - shift) : 0.0f; \
            sum += weight * theirs[i], whole += weight * scales[i].y; \
        } \
    }
#define PARTS_OF(task) ((__global float4 *)PARTIAL_POINTER + (task) * splits * (HEADS * PITCH))
