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
INLINE int tiles_done(Stage stage) {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(stage.done) : "memory");
    return count;
}
INLINE void announce_tiles(Stage stage, int count) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(stage.done), "r"(count) : "memory");
}
INLINE uint device_clock(void) {
    uint nanoseconds;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(nanoseconds));
    return nanoseconds;
}
#else
INLINE int tiles_done(Stage stage) { return *stage.done; }
#if defined(__clang__) && defined(__x86_64__)
INLINE uint device_clock(void) { return __builtin_readcyclecounter() >> 4; }
#else
INLINE uint device_clock(void) { return 0; }
#endif
#endif

// A wait that runs out fails the run, and ends all others.
INLINE void await_stages(Stage stage) {
    if (stage.is_ready) return;
    if (IS_FIRST_ITEM) {
        long polls = 0;
        while (tiles_done(stage) < stage.before && ++polls < PATIENCE) {}
        if (polls == PATIENCE) require(false, stage.failure, stage.code), atomic_or(stage.done, 1 << 30);
        if (stage.stamp) *stage.stamp = device_clock();
    }
#if DEVICE_IS_CPU
    GLOBAL_FENCE();
#else
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
#endif
}
