// Which part of the output a block computes.
#pragma once

#include "expert_table.cuh"
#include "params.cuh"
#include "tile.cuh"

namespace mirgemm {

struct Work {
  int first_token, tokens;  // no tokens: nothing is left to do
  int expert, first_row;
  int first_k_block, end_k_block;
};

// Called by a whole warp. Tiles are taken in bands of a few token tiles by all rows, so that the blocks which run
// together share their operands in L2. The blocks of a cluster differ in their rows (a pair) or in their split of K.
template <class T>
__device__ Work locate(const Params& p, uint32_t index) {
  if (index >= uint32_t(p.row_units) * p.token_tiles) return {};
  const uint32_t band_start = index / (p.band * p.row_units) * p.band, within = index - band_start * p.row_units;
  const uint32_t width = min(p.band, p.token_tiles - band_start);
  const int token_tile = band_start + within % width, row_unit = within / width, rank = __clusterRelativeBlockRank();

  Work work{token_tile * p.tile_tokens, min(p.tokens - token_tile * p.tile_tokens, p.tile_tokens)};
  if (p.offsets) ExpertTable<T>::find(p, token_tile, work.expert, work.first_token, work.tokens);
  work.first_row = (T::PAIR > 1 ? row_unit * T::PAIR + rank : row_unit) * T::ROWS;
  work.first_k_block = T::PERSISTENT ? 0 : rank * p.split_k_blocks;
  work.end_k_block = T::PERSISTENT ? p.k_blocks : min(work.first_k_block + p.split_k_blocks, p.k_blocks);
  return work;
}

}  // namespace mirgemm
