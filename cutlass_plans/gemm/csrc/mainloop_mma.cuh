// The mainloop on `mma.sync`: for small M, where a warp can work on as few as 16 rows, and for cards without `wgmma`.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "pipeline.cuh"

namespace mirgemm {

// Four 8x8 matrices of a swizzled tile. Each lane names one row of one of them.
__device__ inline void load_matrices(const char* tile, uint32_t row, int chunk, uint32_t (&to)[4]) {
  const auto& source = *reinterpret_cast<const cute::uint128_t*>(tile + row * K_BLOCK_BYTES + (chunk ^ row % 8) * 16);
  cute::SM75_U32x4_LDSM_N::copy(source, to[0], to[1], to[2], to[3]);
}

// The B fragments of two instructions: 8 tokens from row `first` on, by half a K block in the weight's order of K.
template <class T>
__device__ void load_tokens(const char* x, uint32_t first, int half, uint32_t (&to)[4]) {
  const int lane = T::lane();
  if constexpr (T::Format::FOR_FP8) {
    const uint32_t row = first + lane / 4 % T::TOKENS;
    const auto words = *reinterpret_cast<const uint4*>(x + row * K_BLOCK_BYTES + (lane % 4 * 2 + half ^ row % 8) * 16);
    to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
  } else {
    load_matrices(x, first + lane % 8 % T::TOKENS, 4 * half + lane / 8, to);
  }
}

// Adds the next `stages` stages of the pipeline to the sums.
template <class T>
__device__ void multiply(Pipeline<T>& pipeline, const Role<T>& role, int stages, typename T::Accumulators& sums) {
  using Atom = typename T::Instruction::Atom;
  const int lane = T::lane();
#pragma unroll 1
  for (; stages > 0; --stages, pipeline.advance()) {
    pipeline.wait_until_full();
#pragma unroll
    for (int i = 0; i < T::K_BLOCKS / T::K_GROUPS; ++i) {
      const int k_block = role.k_block(i);
      Packed<T> packed[T::WARP_TILES];
      if constexpr (!T::DENSE)
#pragma unroll
        for (int m = 0; m < T::WARP_TILES; ++m) packed[m].load(pipeline, role.row_tile(m), k_block);

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t b[T::OCTETS][4];  // 8 tokens by 32 of K
#pragma unroll
        for (int n = 0; n < T::OCTETS; ++n) load_tokens<T>(pipeline.x(), k_block * T::TOKENS + 8 * n, half, b[n]);
#pragma unroll
        for (int j = 0; j < 2; ++j)
#pragma unroll
          for (int m = 0; m < T::WARP_TILES; ++m) {
            Fragment a;
            if constexpr (T::DENSE)
              load_matrices(pipeline.codes() + (k_block * T::ROWS + 16 * role.row_tile(m)) * K_BLOCK_BYTES, lane % 16,
                            4 * half + 2 * j + lane / 16, a);
            else
              packed[m].dequantize(2 * half + j, a);
#pragma unroll
            for (int n = 0; n < T::OCTETS; ++n) {
              float* d = sums[m] + 4 * n;
              Atom::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[n][2 * j], b[n][2 * j + 1], d[0], d[1], d[2],
                        d[3]);
            }
          }
      }
    }
    // The barrier does not order a warp's loads against TMA. Without this fence, TMA could refill the stage while an
    // `ldmatrix` is still in flight.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    pipeline.release();
  }
}

}  // namespace mirgemm
