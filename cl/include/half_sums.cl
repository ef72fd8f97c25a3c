// Arithmetic on pairs of halves, which many GPUs do at twice the rate of floats. A sum of them takes at most
// HALF_TERMS terms, and is then added to a float. One that overflows must be computed again in floats.
// NVIDIA's compiler has the type but not its built-in functions, so none is used.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half2 Pair;
#define HALF_TERMS 32

#ifdef cl_khr_fp16
INLINE Pair as_pair(uint bits) { return as_half2(bits); }
#else
INLINE Pair as_pair(uint bits) { return ((union { uint bits; Pair pair; }){bits}).pair; }
#endif
INLINE Pair add_product(Pair sum, Pair a, Pair b) { return a * b + sum; }
INLINE float4 floats_of_pairs(Pair near, Pair far) { return (float4)((float)near.x, (float)near.y, (float)far.x, (float)far.y); }
INLINE float total_of_pair(Pair pair) { return (float)(half)(pair.x + pair.y); }
