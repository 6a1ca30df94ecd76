// Makes CUTLASS 4.2 work around the driver's fault with small tensors, which `without_driver_fault` in
// gemm/tensor_map.py describes. CUTLASS does so itself from 4.3.4 on.
#pragma once

#include <cstdint>
#include <cutlass/cuda_host_adapter.hpp>

namespace mirgemm {

// Of the types in which the stock kernels load FP4 codes, their scales and BF16 values.
inline int element_bits(CUtensorMapDataType type) {
  if (type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B || type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B) return 4;
  return type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 8 : 16;
}

// `strides` are in bytes, and begin with that of the second axis.
template <class... Others>
CUresult guarded_cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, int rank, void* address,
                                        const uint64_t* sizes, const uint64_t* strides, Others... others) {
  const CUresult result = cutlass::call_cuTensorMapEncodeTiled(map, type, rank, address, sizes, strides, others...);
  uint64_t bytes = sizes[0] * element_bits(type) / 8;
  for (int axis = 1; axis < rank; ++axis) bytes += (sizes[axis] - 1) * strides[axis - 1];
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver <= 13010 && bytes < 128 << 10) map->opaque[1] &= ~(uint64_t{1} << (85 - 64));
  return result;
}

template <class... Arguments>
CUresult guarded_cuTensorMapEncodeIm2col(Arguments... arguments) {
  return cutlass::call_cuTensorMapEncodeIm2col(arguments...);
}

}  // namespace mirgemm

#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(function) mirgemm::guarded_##function
