// The mainloop on `wgmma`, for larger M. While one batch of instructions runs, the next one's weights are dequantized.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>  // not mma_sm90.hpp, whose sparse atoms take seconds to compile
#include <utility>

#include "aside.cuh"
#include "pipeline.cuh"

namespace mirgemm {

// The descriptor of a swizzled tile: its address, 1024 bytes from 8 rows to the next, and the 128-byte swizzle.
// Addresses count in 16 bytes, so that the next instruction's part of K is 2 further.
__device__ inline uint64_t describe(const char* tile, uint32_t further) {
  const uint32_t low = cute::cast_smem_ptr_to_uint(tile) % (1 << 18) / 16 + (1 << 16) + further;
  return low | 1024ull / 16 << 32 | 1ull << 62;
}

// That of codes which are MATRICES: no swizzle, 128 bytes to the next matrix along K, and 512 to the next 8 rows.
__device__ inline uint64_t describe_matrices(const char* tile, int slice) {
  const uint32_t low = cute::cast_smem_ptr_to_uint(tile) % (1 << 18) / 16 + (128 / 16 << 16) + 256 / 16 * slice;
  return low | 512ull / 16 << 32;
}

// CuTe's atom for the emitted instruction, with A in registers (dequantized) or in shared memory.
template <class Atom, size_t... J>
__device__ void wgmma(const Fragment& a, uint64_t b, float* d, bool adds, std::index_sequence<J...>) {
  Atom::fma(a[0], a[1], a[2], a[3], b, d[J]..., cute::SM90::GMMA::ScaleOut(adds));
}

template <class Atom, size_t... J>
__device__ void wgmma(uint64_t a, uint64_t b, float* d, bool adds, std::index_sequence<J...>) {
  Atom::fma(a, b, d[J]..., cute::SM90::GMMA::ScaleOut(adds));
}

// Keeps the compiler from moving ordinary uses of the sums in among the asynchronous ones.
template <class T>
__device__ void pin(typename T::Accumulators& sums) {
#pragma unroll
  for (auto& tile : sums)
#pragma unroll
    for (float& sum : tile) cute::warpgroup_fence_operand(sum);
}

// A warp's share of one K block of the weight.
template <class T>
struct WarpWeights {
  Packed<T> tiles[T::WARP_TILES];

  __device__ void load(const Pipeline<T>& pipeline, const Role<T>& role, int k_block) {
#pragma unroll
    for (int m = 0; m < T::WARP_TILES; ++m) tiles[m].load(pipeline, role.row_tile(m), k_block);
  }
};

// Starts COUNT instructions along K, from the `first` of the K block, for each of the warp's tiles.
template <int COUNT, class T>
__device__ void start_batch(const Pipeline<T>& pipeline, const Role<T>& role, const WarpWeights<T>& weights,
                            int k_block, int first, typename T::Accumulators& sums, bool adds) {
  std::conditional_t<T::AS_IT_LIES, uint64_t, Fragment> a[COUNT][T::WARP_TILES];
#pragma unroll
  for (int j = 0; j < COUNT; ++j)
#pragma unroll
    for (int m = 0; m < T::WARP_TILES; ++m)
      if constexpr (T::DENSE) {
        a[j][m] = describe(pipeline.codes() + (k_block * T::ROWS + role.row_tile(m) / 4 * 64) * K_BLOCK_BYTES, 2 * j);
      } else if constexpr (T::AS_IT_LIES) {
        a[j][m] = describe_matrices(pipeline.matrices(role.row_tile(m) / 4 * 4, k_block), first + j);
      } else {
        weights.tiles[m].dequantize(first + j, a[j][m]);
#pragma unroll
        for (uint32_t& reg : a[j][m]) cute::warpgroup_fence_operand(reg);
      }
  constexpr int IN_A_ROW = T::K_BLOCKS / T::X_BLOCKS;  // K blocks in a swizzled row of x
  const char* x = pipeline.x() + k_block / IN_A_ROW * role.tile_tokens * K_BLOCK_BYTES;
  cute::warpgroup_arrive();
#pragma unroll
  for (int j = 0; j < COUNT; ++j)
#pragma unroll
    for (int m = 0; m < T::WARP_TILES; ++m)
      wgmma<typename T::Instruction::Atom>(a[j][m], describe(x, k_block % IN_A_ROW * 4 + 2 * (first + j)), sums[m],
                                           adds || j > 0, std::make_index_sequence<T::TOKENS / 2>());
  cute::warpgroup_commit_batch();
}

// Adds the next `stages` stages of the pipeline to the sums.
template <class T>
__device__ void multiply_run(Pipeline<T>& pipeline, const Role<T>& role, int stages, typename T::Accumulators& sums) {
  constexpr int SLICES = T::FP8 ? 2 : 4;  // instructions for a K block
  constexpr int BATCH = T::AS_IT_LIES ? SLICES : 2;
  constexpr bool AHEAD = T::FP8 && !T::AS_IT_LIES;                // with BF16 inputs, loading ahead gains nothing
  constexpr bool SCALES_SUMS = T::FP8 && T::Format::SCALES_SUMS;  // a stage is then one record of scales
  static_assert(T::K_GROUPS == 1 && (!SCALES_SUMS || T::K_BLOCKS == T::Format::RECORD_K_BLOCKS));

  typename T::Accumulators of_stage = {};
  typename T::Accumulators& target = SCALES_SUMS ? of_stage : sums;
  Pipeline<T> previous;
  WarpWeights<T> weights, next;
  if constexpr (AHEAD) pipeline.wait_until_full(), next.load(pipeline, role, 0);
  pin<T>(target);
  // There is always a stage. If the compiler cannot see that, it makes each instruction wait for the last.
#pragma unroll 1
  for (int done = 0; done == 0 || done < stages; ++done, previous = pipeline, pipeline.advance()) {
    if constexpr (!AHEAD) pipeline.wait_until_full();
#pragma unroll
    for (int k_block = 0; k_block < T::K_BLOCKS; ++k_block) {
      if constexpr (AHEAD)
        weights = next;
      else
        weights.load(pipeline, role, k_block);
#pragma unroll
      for (int first = 0; first < SLICES; first += BATCH) {
        // Beside `wgmma`, shared memory is slow to answer, so the weights are loaded one batch ahead.
        if (AHEAD && first + BATCH == SLICES) {
          if (k_block + 1 < T::K_BLOCKS) {
            next.load(pipeline, role, k_block + 1);
          } else if (done + 1 < stages) {
            Pipeline<T> following = pipeline;
            following.advance();
            following.wait_until_full();
            next.load(following, role, 0);
          }
        }
        start_batch<BATCH>(pipeline, role, weights, k_block, first, target, !SCALES_SUMS || k_block + first > 0);
        cute::warpgroup_wait<1>();
        // The previous stage's last batch has now finished, and its loads have been used, so no fence is needed.
        if (k_block + first == 0 && done > 0) previous.release();
      }
    }
    if constexpr (SCALES_SUMS) {
      cute::warpgroup_wait<0>();
      pin<T>(of_stage);
#pragma unroll
      for (int m = 0; m < T::WARP_TILES; ++m) {
        const float2 factors = T::Format::factors(weights.tiles[m].scales.words);
#pragma unroll
        for (int i = 0; i < T::TOKENS / 2; ++i)
          sums[m][i] = __fmaf_rn(of_stage[m][i], i % 4 < 2 ? factors.x : factors.y, sums[m][i]);
      }
      pin<T>(sums);
    }
  }
  cute::warpgroup_wait<0>();
  pin<T>(sums);
  previous.release();
}

// Adds the next `stages` stages of the pipeline to the sums.
template <class T>
__device__ void multiply(Pipeline<T>& pipeline, const Role<T>& role, int stages, typename T::Accumulators& sums) {
  if constexpr (!T::FP8 || T::Format::SCALES_SUMS) {
    multiply_run(pipeline, role, stages, sums);
  } else {
    constexpr int RUN = RUN_K_BLOCKS / T::K_BLOCKS;
    Aside<T> aside = {};
#pragma unroll 1
    for (int done = 0;; done += RUN) {
      multiply_run(pipeline, role, min(stages - done, RUN), sums);
      if (done > 0) aside.add_to(sums);
      if (done + RUN >= stages) break;
      aside.take_from(sums);
    }
  }
}

}  // namespace mirgemm
