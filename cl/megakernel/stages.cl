// What a kernel gets in place of its arguments, when it is a stage of cl/megakernel/chain.cl.
#if DEVICE_IS_CPU
#define STAGE_SPACE __private
#define PATIENCE (1L << 36)
#define IS_FIRST_ITEM true
#else
#define STAGE_SPACE __local
#define PATIENCE (1 << 24)
#define IS_FIRST_ITEM (get_local_id(0) == 0)
#endif

typedef struct {
    STAGE_SPACE const ulong *memories;
    STAGE_SPACE const int *words;
    volatile __global int *done, *failure;  // the first counts tiles
    __global uint *stamp;                   // where to note the time at which it starts, if anywhere
    int code, tile, is_ready;               // a group's later tiles of a stage need not wait again
    int before;                             // the tiles of earlier phases
} Stage;

#ifdef __NV_CL_C_VERSION
// To acquire empties the cache that another group may be working in. So it is done once, where a fence can do that alone.
INLINE int has_turn(Stage stage, const int has_fence) {
    int count;
    if (has_fence) asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(stage.done) : "memory");
    else asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(stage.done) : "memory");
    if (has_fence && count >= stage.before) asm volatile("fence.acquire.gpu;" ::: "memory");
    return count >= stage.before;
}
INLINE void announce_tiles(Stage stage, int count) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(stage.done), "r"(count) : "memory");
}
// Read anew, or the compiler would keep what every stage derives from it in registers, through all stages.
INLINE uint item_in_stage(void) {
    uint item;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(item));
    return item;
}
INLINE uint device_clock(void) {
    uint nanoseconds;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(nanoseconds));
    return nanoseconds;
}
#else
#define has_turn(stage, has_fence) (*(stage).done >= (stage).before)
#define item_in_stage() ((uint)get_local_id(0))
#if defined(__clang__) && defined(__x86_64__)
INLINE uint device_clock(void) { return __builtin_readcyclecounter() >> 4; }
#else
INLINE uint device_clock(void) { return 0; }
#endif
#endif

// A wait that runs out fails the run, and ends all others.
INLINE void await_stages(Stage stage, const int has_fence) {
    if (stage.is_ready) return;
    if (IS_FIRST_ITEM) {
        long polls = 0;
        while (!has_turn(stage, has_fence) && ++polls < PATIENCE) {}
        if (polls == PATIENCE) require(false, stage.failure, stage.code), atomic_or(stage.done, 1 << 30);
        if (stage.stamp) *stage.stamp = device_clock();
    }
#if DEVICE_IS_CPU
    GLOBAL_FENCE();
#else
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
#endif
}
