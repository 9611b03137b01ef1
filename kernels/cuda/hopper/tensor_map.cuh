// Describing bf16 arrays to TMA, which copies boxes of them into shared memory as `swizzled` lays them out.
#pragma once

#include "kernels/cuda/context.cuh"

// A three-dimensional array, innermost first, read in boxes of 64 x box_y x box_z.
struct MappedArray {
    void *data;
    cuuint64_t sizes[3], byte_strides[2];
    cuuint32_t box_y, box_z;
};

inline bool map_array(CudaBackend &gpu, CUtensorMap &map, const MappedArray &array) {
    const cuuint32_t box[3] = {64, array.box_y, array.box_z}, every_element[3] = {1, 1, 1};
    CUresult status = gpu.encode_tensor_map(
        &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, array.data, array.sizes, array.byte_strides, box,
        every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
        gpu.fail("a matmul's operand of width %d is not aligned to 16 bytes (driver error %d)",
                 int(array.sizes[0]), status);
    return status == CUDA_SUCCESS;
}

// In boxes of `box_rows` rows of one matrix.
inline bool map_weight(CudaBackend &gpu, CUtensorMap &map, const Weight &weight, cuuint32_t box_rows) {
    cuuint64_t cols = weight.cols, rows = weight.rows, count = weight.count;
    return map_array(
        gpu, map,
        {weight.data, {cols, rows, count}, {cols * sizeof(bf16), rows * cols * sizeof(bf16)}, box_rows, 1});
}
