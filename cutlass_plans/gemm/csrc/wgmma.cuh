// What the mainloops on `wgmma` share.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>  // not mma_sm90.hpp, whose sparse atoms take seconds to compile
#include <utility>

#include "pipeline.cuh"

namespace mirgemm {

// The descriptor of a swizzled tile: its address, 1024 bytes from 8 rows to the next, and the 128-byte swizzle.
// Addresses count in 16 bytes, so that the next 16 of K are 2 further.
__device__ inline uint64_t describe(const char* tile) {
  return cute::cast_smem_ptr_to_uint(tile) % (1 << 18) / 16 | 1ull << 16 | 1024ull / 16 << 32 | 1ull << 62;
}

// CuTe's atom for the emitted instruction, with A in registers (dequantized) or in shared memory (BF16).
template <class Atom, size_t... J>
__device__ void wgmma(const Fragment& a, uint64_t b, float* d, std::index_sequence<J...>, bool adds = true) {
  Atom::fma(a[0], a[1], a[2], a[3], b, d[J]..., cute::SM90::GMMA::ScaleOut(adds));
}

template <class Atom, size_t... J>
__device__ void wgmma(uint64_t a, uint64_t b, float* d, std::index_sequence<J...>) {
  Atom::fma(a, b, d[J]...);
}

// Keeps the compiler from moving ordinary uses of the sums in among the asynchronous ones.
template <class T>
__device__ void pin(typename T::Accumulators& sums) {
#pragma unroll
  for (auto& tile : sums)
#pragma unroll
    for (float& sum : tile) cute::warpgroup_fence_operand(sum);
}

}  // namespace mirgemm
