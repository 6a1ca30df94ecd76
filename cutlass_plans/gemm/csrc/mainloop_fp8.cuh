// The mainloop on `wgmma` with FP8 inputs. While one K block is multiplied, the next is converted to E4M3.
#pragma once

#include "wgmma.cuh"

namespace mirgemm {

// Multiplies the next `stages` stages of the pipeline into `sums`, from zero. Gives the last K block's scales.
template <class T>
__device__ void multiply_run(Pipeline<T>& pipeline, const Role<T>& role, int stages, typename T::Accumulators& sums,
                             Packed<T> (&packed)[T::WARP_TILES]) {
  Pipeline<T> previous;
  pin<T>(sums);
#pragma unroll 1
  for (int done = 0; done < stages; ++done, previous = pipeline, pipeline.advance()) {
    pipeline.wait_until_full();
#pragma unroll
    for (int k_block = 0; k_block < T::K_BLOCKS; ++k_block) {
      // A swizzled row of x holds two K blocks.
      const uint64_t x = describe(pipeline.x() + k_block / 2 * role.tile_tokens * K_BLOCK_BYTES) + k_block % 2 * 4;
      Fragment a[2][T::WARP_TILES];
#pragma unroll
      for (int m = 0; m < T::WARP_TILES; ++m) {
        packed[m].load(pipeline, role.row_tile(m), k_block);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          T::Format::to_e4m3(packed[m].codes, packed[m].scales.words, j, a[j][m]);
#pragma unroll
          for (uint32_t& reg : a[j][m]) cute::warpgroup_fence_operand(reg);
        }
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int j = 0; j < 2; ++j)
#pragma unroll
        for (int m = 0; m < T::WARP_TILES; ++m)
          wgmma<typename T::Instruction::Atom>(a[j][m], x + 2 * j, sums[m], std::make_index_sequence<T::TOKENS / 2>(),
                                               k_block + j > 0 || done > 0);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      // The previous stage's last batch has now finished, and so have the loads that fed it, so no fence is needed.
      if (k_block == 0 && done > 0) previous.release();
    }
  }
  cute::warpgroup_wait<0>();
  pin<T>(sums);
  if constexpr (T::Format::SCALES_SUMS)  // no instruction has used these loads yet
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  previous.release();
}

// The sums of the next `stages` stages. FP8 tensor cores keep only about 14 bits of a sum, so it is taken in runs,
// which are added in FP32.
template <class T>
__device__ void multiply(Pipeline<T>& pipeline, const Role<T>& role, int stages, typename T::Accumulators& sums) {
  Packed<T> packed[T::WARP_TILES];
  if constexpr (T::RUN_STAGES == 0) {
    multiply_run(pipeline, role, stages, sums, packed);
  } else {
    typename T::Accumulators run = {};
#pragma unroll 1
    for (; stages > 0; stages -= T::RUN_STAGES) {
      multiply_run(pipeline, role, min(stages, T::RUN_STAGES), run, packed);
#pragma unroll
      for (int m = 0; m < T::WARP_TILES; ++m) {
        float2 factors{1, 1};
        if constexpr (T::Format::SCALES_SUMS) factors = T::Format::factors(packed[m].scales.words);
#pragma unroll
        for (int i = 0; i < T::TOKENS / 2; ++i)
          sums[m][i] = __fmaf_rn(run[m][i], i % 4 < 2 ? factors.x : factors.y, sums[m][i]);
      }
    }
  }
}

}  // namespace mirgemm
