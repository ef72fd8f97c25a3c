// How a generic kernel is entered. Its buffers have no types, and every size is one of its `numbers`, which begin
// with the buffers' bases. Whatever is defined before this file depends on the device alone.
#if DEVICE_IS_CPU  // PoCL compiles a kernel three times, for its launchers; a function that it calls, only once.
#define WORK_ITEM_KIND OUTLINED
#define ONE_BY_ONE _Pragma("clang loop vectorize(disable) interleave(disable) unroll(disable)")
#else
#define WORK_ITEM_KIND INLINE
#define ONE_BY_ONE NO_UNROLL
#endif

typedef __global uchar *Buffer;
#define WORK_ITEM(name) WORK_ITEM_KIND void JOINED(name, _item)(const Buffer *buffers, const int *numbers, int item)
#define GENERIC_KERNEL(name) WORK_ITEM(name); \
    IN_GROUPS_OF(GROUP_SIZE) void name(PACKED_PARAMETERS) { \
        const Buffer buffers[] = {BUFFERS}; \
        int numbers[NUMBER_COUNT]; \
        UNPACKING; \
        const size_t item = get_global_id(0) + (size_t)groups_before * GROUP_SIZE; \
        if (item < (size_t)items) WITH_LANES(name, _item)(buffers, numbers, (int)item); \
    } \
    WORK_ITEM(name)
#define START_OF(type, buffer) ((__global type *)buffers[buffer] + (uint)numbers[buffer])
#define LANE_NUMBERS WITH_LANES(LANE_NUMBERS, LANES)
#define LOAD_LANES(type, lanes, space, pointer) LOAD_VECTOR(type, lanes, space, pointer)
#define STORE_LANES(type, lanes, space, pointer, value) STORE_VECTOR(type, lanes, space, pointer, value)
