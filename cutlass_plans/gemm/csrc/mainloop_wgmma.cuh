// The mainloop on `wgmma`, for larger M. While half a K block is multiplied, the next half is dequantized.
#pragma once

#include "wgmma.cuh"

namespace mirgemm {

// Adds the next `stages` stages of the pipeline to the sums.
template <class T>
__device__ void multiply(Pipeline<T>& pipeline, const Role<T>& role, int stages, typename T::Accumulators& sums) {
  constexpr int SLICES = T::DENSE ? 4 : 2;  // of 16 along K, in one batch of instructions
  Pipeline<T> previous;
  pin<T>(sums);
#pragma unroll 1
  for (int done = 0; done < stages; ++done, previous = pipeline, pipeline.advance()) {
    pipeline.wait_until_full();
#pragma unroll
    for (int i = 0; i < T::K_BLOCKS / T::K_GROUPS; ++i) {
      const int k_block = role.k_block(i);
      const uint64_t x = describe(pipeline.x() + k_block * role.tile_tokens * K_BLOCK_BYTES);
      Packed<T> packed[T::WARP_TILES];
      if constexpr (!T::DENSE)
#pragma unroll
        for (int m = 0; m < T::WARP_TILES; ++m) packed[m].load(pipeline, role.row_tile(m), k_block);

#pragma unroll
      for (int first = 0; first < 4; first += SLICES) {
        std::conditional_t<T::DENSE, uint64_t, Fragment> a[SLICES][T::WARP_TILES];
#pragma unroll
        for (int j = 0; j < SLICES; ++j)
#pragma unroll
          for (int m = 0; m < T::WARP_TILES; ++m)
            if constexpr (T::DENSE) {
              a[j][m] =
                  describe(pipeline.codes() + (k_block * T::ROWS + role.row_tile(m) / 4 * 64) * K_BLOCK_BYTES) + 2 * j;
            } else {
              packed[m].dequantize(first + j, a[j][m]);
#pragma unroll
              for (uint32_t& reg : a[j][m]) cute::warpgroup_fence_operand(reg);
            }
        cute::warpgroup_arrive();
#pragma unroll
        for (int j = 0; j < SLICES; ++j)
#pragma unroll
          for (int m = 0; m < T::WARP_TILES; ++m)
            wgmma<typename T::Instruction::Atom>(a[j][m], x + 2 * (first + j), sums[m],
                                                 std::make_index_sequence<T::TOKENS / 2>());
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        // The previous stage's last batch has now finished, and so have the loads that fed it, so no fence is needed.
        if (i == 0 && first == 0 && done > 0) previous.release();
      }
    }
  }
  cute::warpgroup_wait<0>();
  pin<T>(sums);
  previous.release();
}

}  // namespace mirgemm
