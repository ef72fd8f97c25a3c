// Adds the dot product of two words of four signed bytes, in one instruction.
INLINE int add_dot(int a, int b, int sum) {
#if DOT_sdot4
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#elif DOT_sudot4
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif DOT_dp4a
    int result;
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum));
    return result;
#elif DOT_arm_dot
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_accumulate_int8 : enable
    return arm_dot_acc(as_char4(a), as_char4(b), sum);
#else
    return dot(as_char4(a), as_char4(b)) + sum;
#endif
}

INLINE int4 add_dots(int a, int4 b, int4 sums) {
    return (int4)(add_dot(a, b.x, sums.x), add_dot(a, b.y, sums.y), add_dot(a, b.z, sums.z), add_dot(a, b.w, sums.w));
}
