// Which expert a token tile belongs to. The experts' tiles are numbered in order.
//
// A block reads the offsets once, into shared memory that the launch adds after the tile's own. With hundreds of
// experts, reading them from L2 for each tile would take longer than the tile.
#pragma once

#include "params.cuh"
#include "tile.cuh"

namespace mirgemm {

// Experts go in groups of 32, one for each lane. `tiles.py` counts the table's bytes.
template <class T>
struct ExpertTable {
  // Called by the whole block.
  __device__ static void fill(const Params& p) {
#pragma unroll 1
    for (int first = 32 * T::warp(); first < p.experts; first += blockDim.x) {
      const int mine = first + T::lane();
      const int begin = __ldcg(p.offsets + min(mine, p.experts)), end = __ldcg(p.offsets + min(mine + 1, p.experts));
      int through = tiles(begin, end);
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2)
        if (const int before = __shfl_up_sync(~0u, through, distance); T::lane() >= distance) through += before;
      entries()[mine] = {begin, through};
      if (T::lane() == 31 && first + 32 >= p.experts) entries()[mine + 1].begin = end;
    }
    __syncthreads();
  }

  // Called by a whole warp. A tile past the last one has no tokens.
  __device__ static void find(const Params& p, int tile, int& expert, int& first_token, int& tokens) {
    int group_start = 0;
#pragma unroll 8
    for (int next = 32; next < p.experts; next += 32)
      if (const int count = entries()[next - 1].through; group_start == next - 32 && tile >= count)
        tile -= count, group_start = next;

    const int mine = group_start + T::lane(), end = entries()[mine + 1].begin;
    const auto [begin, through] = entries()[mine];
    const int within = tile - (through - tiles(begin, end)), start = begin + within * T::TOKENS;
    const bool owns = within >= 0 && tile < through;
    expert = __reduce_max_sync(~0u, owns ? mine : 0);
    first_token = __reduce_max_sync(~0u, owns ? start : 0);
    tokens = min(__reduce_max_sync(~0u, owns ? min(end, p.tokens) - start : 0), T::TOKENS);
  }

 private:
  struct alignas(8) Entry {
    int begin;    // the expert's first token
    int through;  // the tiles of this expert and of the earlier ones in its group
  };
  static_assert(T::SHARED_BYTES % alignof(Entry) == 0);

  __device__ static Entry* entries() { return reinterpret_cast<Entry*>(shared_memory() + T::SHARED_BYTES); }
  __device__ static int tiles(int begin, int end) { return (end - begin + T::TOKENS - 1) / T::TOKENS; }
};

}  // namespace mirgemm
