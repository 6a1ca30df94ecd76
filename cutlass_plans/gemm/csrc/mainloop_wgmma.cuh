// The mainloop on `wgmma`, for many tokens on Hopper. While half a step is multiplied, the next half is widened.
#pragma once

#include <cute/layout.hpp>  // first: the next one uses it

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "ring.cuh"

namespace mirgemm {

// The descriptor of a swizzled tile: its address, 1024 bytes from 8 rows to the next, and the 128-byte swizzle.
// Addresses count in 16 bytes, so that the next 16 of K are 2 further.
__device__ inline uint64_t describe(const char* tile) {
  return cute::cast_smem_ptr_to_uint(tile) % (1 << 18) / 16 | 1ull << 16 | 1024ull / 16 << 32 | 1ull << 62;
}

template <class T, size_t... I>
__device__ void wgmma(const Fragment& a, uint64_t b, float* d, std::index_sequence<I...>) {
  using namespace cute;
  using Atom = decltype(SM90::GMMA::rs_op_selector<bfloat16_t, bfloat16_t, float, Shape<_64, Int<T::TOKENS>, _16>>());
  Atom::fma(a[0], a[1], a[2], a[3], b, d[I]...);
}

template <class T, size_t... I>
__device__ void wgmma(uint64_t a, uint64_t b, float* d, std::index_sequence<I...>) {
  using namespace cute;
  using Atom = decltype(SM90::GMMA::ss_op_selector<bfloat16_t, bfloat16_t, float, Shape<_64, Int<T::TOKENS>, _16>>());
  Atom::fma(a, b, d[I]...);
}

// Keeps the compiler from moving ordinary uses of the sums in among the asynchronous ones.
template <class T>
__device__ void pin(typename T::Accumulators& sums) {
#pragma unroll
  for (auto& tile : sums)
#pragma unroll
    for (float& sum : tile) cute::warpgroup_fence_operand(sum);
}

// Adds the next `stages` stages of the ring to the sums.
template <class T>
__device__ void multiply(Ring<T>& ring, const Role<T>& role, int stages, typename T::Accumulators& sums) {
  constexpr int SLICES = T::DENSE ? 4 : 2;  // of 16 along K, in one batch of instructions
  Ring<T> previous;
  pin<T>(sums);
#pragma unroll 1
  for (int done = 0; done < stages; ++done, previous = ring, ring.advance()) {
    ring.wait_until_full();
#pragma unroll
    for (int i = 0; i < T::STEPS / T::K_GROUPS; ++i) {
      const int step = role.step(i);
      const uint64_t x = describe(ring.x() + step * T::TOKENS * STEP_BYTES);
      Packed<T> packed[T::WARP_TILES];
      if constexpr (!T::DENSE)
#pragma unroll
        for (int m = 0; m < T::WARP_TILES; ++m) packed[m].load(ring, role.row_tile(m), step);

#pragma unroll
      for (int first = 0; first < 4; first += SLICES) {
        std::conditional_t<T::DENSE, uint64_t, Fragment> a[SLICES][T::WARP_TILES];
#pragma unroll
        for (int j = 0; j < SLICES; ++j)
#pragma unroll
          for (int m = 0; m < T::WARP_TILES; ++m)
            if constexpr (T::DENSE) {
              a[j][m] = describe(ring.codes() + (step * T::ROWS + role.row_tile(m) / 4 * 64) * STEP_BYTES) + 2 * j;
            } else {
              packed[m].widen(first + j, a[j][m]);
#pragma unroll
              for (uint32_t& reg : a[j][m]) cute::warpgroup_fence_operand(reg);
            }
        cute::warpgroup_arrive();
#pragma unroll
        for (int j = 0; j < SLICES; ++j)
#pragma unroll
          for (int m = 0; m < T::WARP_TILES; ++m)
            wgmma<T>(a[j][m], x + 2 * (first + j), sums[m], std::make_index_sequence<T::TOKENS / 2>());
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        // Its last batch has just finished, and so have the loads that fed it: they need no fence.
        if (i == 0 && first == 0 && done > 0) previous.release();
      }
    }
  }
  cute::warpgroup_wait<0>();
  pin<T>(sums);
  previous.release();
}

}  // namespace mirgemm
