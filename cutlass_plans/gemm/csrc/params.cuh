// The one argument of every kernel. Its twin is in `params.py`.
#pragma once

#include <cstdint>

namespace mirgemm {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct Gate {
  float linear, cubic, limit, offset;
};

struct Params {
  TensorMap x, codes, scales, staged_out;
  void* out;
  const float* column_scale;  // one for each packed row, or null
  const float* bias;          // likewise
  const float* token_scale;   // of FP8 inputs
  const int* offsets;         // where each expert's tokens begin, or null
  const char* upcoming;       // the next GEMM's weight, or null
  void* workspace;            // for stream-K, or null
  int64_t out_stride;

  int upcoming_bytes;  // how much of that weight to prefetch
  int tokens, out_features;
  int rows;  // packed rows of one expert
  int experts;
  int k_blocks;
  int split_k_blocks;  // the length of one split of K, which is summed from zero
  int split;           // blocks of a cluster, which take one split each
  int row_units;       // tiles along the rows, or pairs of them
  int token_tiles;
  int tile_tokens;       // that a tile loads. `wgmma` may multiply more: TMA is slow to fill a box with zeros.
  int band;              // token tiles that are taken together: see `locate`
  int stream_k_tiles;    // 0 without stream-K
  int stream_k_stages;   // of a block's run,
  int stream_k_longer;   // but so many first blocks have one more
  int wait_for_offsets;  // the previous kernel may have written them
  int box_per_k_block;   // the tensor maps of BF16 operands have no axis of K blocks
  int accumulate, fp32, gated;
  Gate gate;
};

}  // namespace mirgemm
