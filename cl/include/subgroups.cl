// `from_lane_xor(value, mask)`: the float of the work-item whose number differs by `mask`, which is below SUB_GROUP.
// All work-items of a group must reach it. NVIDIA's is in common.cl, since its tensor cores need it too.
#if SHUFFLE_amd_shuffle
#define from_lane_xor(value, mask) as_float(__builtin_amdgcn_ds_bpermute((get_local_id(0) ^ (mask)) * 4, as_int(value)))
#elif SHUFFLE_intel_shuffle
#define from_lane_xor(value, mask) intel_sub_group_shuffle_xor(value, mask)
#elif SHUFFLE_qcom_shuffle
#pragma OPENCL EXTENSION cl_qcom_subgroup_shuffle : enable
#define from_lane_xor(value, mask) qcom_sub_group_shuffle_xor(value, mask, CLK_SUB_GROUP_SHUFFLE_WIDTH_WAVE_SIZE_QCOM, 0.0f)
#elif SHUFFLE_khr_shuffle
#define from_lane_xor(value, mask) sub_group_shuffle_xor(value, (uint)(mask))
#endif
#define QUAD_FROM_LANE_XOR(v, mask) \
    (float4)(from_lane_xor((v).x, mask), from_lane_xor((v).y, mask), from_lane_xor((v).z, mask), from_lane_xor((v).w, mask))
