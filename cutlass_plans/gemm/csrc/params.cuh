// The one argument of every kernel. `tile_launch.py` packs it field by field.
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
  const int* offsets;         // where each expert's tokens begin, or null
  const char* upcoming;       // the next product's weight
  int64_t out_stride;

  int upcoming_pieces;  // how much of it to prefetch
  int tokens, out_features;
  int rows;  // packed rows of one expert
  int experts;
  int steps;          // of 64 along K
  int segment_steps;  // K is summed in segments of this length, each from zero
  int split;          // blocks of a cluster that take a segment each
  int row_units, token_tiles, band;
  int fresh_offsets;  // they may be a result of the kernel ahead
  int stepwise;       // BF16 operands come a step at a time: their maps have no axis of steps
  int accumulate, fp32, gated;
  Gate gate;
};

}  // namespace mirgemm
