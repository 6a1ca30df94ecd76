// Stream-K: the blocks share the first tiles' stages evenly, so that a last wave does not leave multiprocessors idle.
//
// The stages of those tiles are numbered tile after tile, and each block takes one run of them, from its end backwards.
// A block that stops short of a tile's end leaves its sums in the workspace. The block that has the tile's end adds
// them and stores the tile. So a block leaves sums before anything else, and waits only for blocks of a lower index,
// which have started before it: it cannot wait for ever, even when the grid is not all resident.
#pragma once

#include "params.cuh"
#include "tile.cuh"

namespace mirgemm {

template <class T>
struct StreamK {
  const Params& p;

  __device__ int tile_stages() const { return (p.k_blocks + T::K_BLOCKS - 1) / T::K_BLOCKS; }
  __device__ int first_stage(uint32_t block) const {
    return block * p.stream_k_stages + min(block, uint32_t(p.stream_k_longer));
  }

  __device__ void leave(const typename T::Accumulators& sums) const {
    float4* mine = partials(blockIdx.x);
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const float* from = sums[i / T::OCTETS] + i % T::OCTETS * 4;
      __stcg(mine + i * T::CONSUMERS, {from[0], from[1], from[2], from[3]});
    }
    __syncwarp();
    if (T::lane() == 0) asm volatile("st.release.gpu.b64 [%0], %1;" ::"l"(flag(blockIdx.x)), "l"(READY) : "memory");
  }

  // Adds the sums of the tile's first `k_blocks`, always in the same order.
  __device__ void collect(int k_blocks, typename T::Accumulators& sums) const {
    const int tile_start = first_stage(blockIdx.x) - k_blocks / T::K_BLOCKS;
#pragma unroll 1
    for (int block = blockIdx.x - 1; first_stage(block + 1) > tile_start; --block) {
      for (uint64_t seen = 0; seen != READY;)
        asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(seen) : "l"(flag(block)) : "memory");
      const float4* theirs = partials(block);
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        const float4 part = __ldcg(theirs + i * T::CONSUMERS);
        float* to = sums[i / T::OCTETS] + i % T::OCTETS * 4;
        to[0] += part.x, to[1] += part.y, to[2] += part.z, to[3] += part.w;
      }
      __syncwarp();
      if (T::lane() == 0) *flag(block) = 0;
    }
  }

 private:
  static constexpr int VECTORS = T::WARP_TILES * T::OCTETS;  // of four sums, in a thread

  // The workspace is never cleared beforehand. A flag is set to 64 bits that no tensor holds, as they are NaN in every
  // floating-point type, and its reader clears it again.
  static constexpr uint64_t READY = 0xFFC5'7FA3'FF9B'7FD6;

  // The workspace has [block][vector][thread] sums, and then [block][warp] flags. A warp needs only its own twin's
  // sums.
  __device__ float4* partials(int block) const {
    return static_cast<float4*>(p.workspace) + block * VECTORS * T::CONSUMERS + threadIdx.x;
  }
  __device__ uint64_t* flag(int block) const {
    const auto flags = static_cast<uint64_t*>(p.workspace) + 2 * gridDim.x * VECTORS * T::CONSUMERS;
    return flags + block * T::WARPS + threadIdx.x / 32;
  }
};

}  // namespace mirgemm
