// Which part of the output a block computes.
#pragma once

#include "params.cuh"
#include "tile.cuh"

namespace mirgemm {

struct Work {
  int first_token, tokens;  // no tokens: nothing is left to do
  int expert, first_row;
  int first_k_block, end_k_block;
};

// Experts' token tiles are numbered in order. Each lane counts those of one expert, and a scan finds the tile's owner.
template <class T>
__device__ void find_expert(const Params& p, int tile, Work& work) {
  int expert = 0, first_token = 0, tokens = 0;
#pragma unroll 4
  for (int base = 0; base < p.experts; base += 32) {
    const int mine = base + T::lane();
    const int begin = __ldcg(p.offsets + min(mine, p.experts)), end = __ldcg(p.offsets + min(mine + 1, p.experts));
    const int tiles = (end - begin + T::TOKENS - 1) / T::TOKENS;
    int through = tiles;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      if (const int before = __shfl_up_sync(~0u, through, distance); T::lane() >= distance) through += before;
    if (const int within = tile - (through - tiles); within >= 0 && within < tiles)
      expert = mine, first_token = begin + within * T::TOKENS, tokens = min(end, p.tokens) - first_token;
    tile -= __shfl_sync(~0u, through, 31);
  }
  work.expert = __reduce_max_sync(~0u, expert);
  work.first_token = __reduce_max_sync(~0u, first_token);
  work.tokens = min(__reduce_max_sync(~0u, tokens), T::TOKENS);
}

// Called by a whole warp. Tiles are taken in bands of a few token tiles by all rows, so that the blocks which run
// together share their operands in L2. The blocks of a cluster differ in their rows (a pair) or in their split of K.
template <class T>
__device__ Work locate(const Params& p, uint32_t index) {
  if (index >= uint32_t(p.row_units) * p.token_tiles) return {};
  const uint32_t band_start = index / (p.band * p.row_units) * p.band, within = index - band_start * p.row_units;
  const uint32_t width = min(p.band, p.token_tiles - band_start);
  const int token_tile = band_start + within % width, row_unit = within / width, rank = __clusterRelativeBlockRank();

  Work work{token_tile * T::TOKENS, min(p.tokens - token_tile * T::TOKENS, T::TOKENS)};
  if (p.offsets) find_expert<T>(p, token_tile, work);
  work.first_row = (T::PAIR > 1 ? row_unit * T::PAIR + rank : row_unit) * T::ROWS;
  work.first_k_block = T::PERSISTENT ? 0 : rank * p.split_k_blocks;
  work.end_k_block = T::PERSISTENT ? p.k_blocks : min(work.first_k_block + p.split_k_blocks, p.k_blocks);
  return work;
}

}  // namespace mirgemm
