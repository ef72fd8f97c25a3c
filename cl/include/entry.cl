// How a kernel is entered: `KERNEL(name) { UNPACK_ARGUMENTS();`, and then GROUP_ID, LOCAL_ID and GLOBAL_ID.
// One that can be a stage of a megakernel keeps its local memory in the struct Shared, and reads nothing that an
// earlier layer wrote before it awaits its inputs.
#if DEVICE_IS_CPU
#define ID size_t
#else
#define ID uint  // a GPU divides 64 bits in hundreds of instructions
#endif
#if DEVICE_IS_CPU && (IS_STAGE || IS_OUTLINED)
#define LOCAL_ID 0
#elif IS_STAGE
#define LOCAL_ID item_in_stage()
#else
#define LOCAL_ID ((ID)get_local_id(0))
#endif

// A group of one does without barriers, over which PoCL's compiler takes seconds.
#if GROUP_SIZE > 1
#define GROUP_SPACE __local
#define GROUP_MEMORY LOCAL_MEMORY
#define MEET() barrier(CLK_LOCAL_MEM_FENCE)
#else
#define GROUP_SPACE __private
#define GROUP_MEMORY(name) Shared name[1]
#define MEET()
#endif

// Declares `name` again in an inner block, plus a zero that the compiler cannot see: the sign of a count. So after
// a loop it derives again what it would else have kept in registers through it.
#define AFRESH(name, count) const int name##_again = name + (FEW_REGISTERS ? (uint)(count) >> 31 : 0), name = name##_again

// `pointer + at`, for an `at` that is not negative. Mobile GPUs have no arithmetic of 64 bits, and no memory that needs it.
#if SHORT_OFFSETS
#define ADDRESS(type, pointer, at) ((__global type *)((__global char *)(pointer) + (uint)(at) * (uint)sizeof(type)))
#else
#define ADDRESS(type, pointer, at) ((pointer) + (at))
#endif

#if IS_STAGE
#define KERNEL(name) INLINE void name(Stage stage, __local void *room)
#define UNPACK_ARGUMENTS() UNPACKING
#define GROUP_ID stage.tile
#define GLOBAL_ID (stage.tile * GROUP_SIZE + (int)LOCAL_ID)
#define LOCAL_MEMORY(name) __local Shared *name = (__local Shared *)room
#define AWAIT_INPUTS() if (!DEVICE_IS_CPU) await_stages(stage, ACQUIRING_FENCE)
#else
#define LOCAL_MEMORY(name) __local Shared name[1]
#define AWAIT_INPUTS()
#if IS_OUTLINED  // PoCL compiles a kernel three times, for its launchers; a function that it calls, only once.
#define WORK_ITEM(name) OUTLINED void JOINED(name, _item)(PARAMETERS, size_t own_group, size_t all_groups)
#define KERNEL(name) WORK_ITEM(name); \
    IN_GROUPS_OF(1) void name(PACKED_PARAMETERS) { \
        UNPACKING; \
        WITH_LANES(name, _item)(ARGUMENTS, get_group_id(0) + GROUPS_BEFORE, get_num_groups(0)); \
    } \
    WORK_ITEM(name)
#define UNPACK_ARGUMENTS()
#define GROUP_ID own_group
#define GLOBAL_ID own_group
#define GROUP_COUNT all_groups
#else
#define KERNEL(name) IN_GROUPS_OF(GROUP_SIZE) ATTRIBUTES void name(PACKED_PARAMETERS)
#define UNPACK_ARGUMENTS() UNPACKING
#define GROUP_ID ((ID)get_group_id(0) + GROUPS_BEFORE)
#define GLOBAL_ID ((ID)get_global_id(0) + (ID)GROUPS_BEFORE * GROUP_SIZE)
#define GROUP_COUNT ((ID)get_num_groups(0))
#endif
#endif
