// The online softmax of a warpgroup's 64 rows, in the registers of `wgmma`'s accumulators. Lane 4g + t of a warp has
// its rows g and g + 8, and of each 8 columns 2t and 2t + 1: element i is in row i / 2 % 2.
//
// `../tile.cuh` repeats these roundings in this order, so that a deterministic row has the same bits in a decode step.
#pragma once

#include "arithmetic.cuh"
#include "params.cuh"

namespace mirgemm {

// The number among the work's rows of one of this thread's two.
__device__ inline int own_row(int row) { return threadIdx.x / 32 * 16 + lane() / 4 + 8 * row; }

template <class C>
struct Softmax {
  using Scores = float[C::KEYS / 2];
  using Terms = uint32_t[C::KEYS / 4];

  float values[C::DIM / 2] = {};       // weighted by the terms, 2^(score - peak)
  float peak[2] = {NO_PEAK, NO_PEAK};  // the largest score
  float total[2] = {};                 // of this lane's terms
  float decay[2];                      // which the values have yet to be multiplied by

  __device__ static void mask(const Params& p, const Work& work, int tile, Scores& scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int after = work.position + own_row(row) / C::GROUP + 1, first_key = tile * C::KEYS + lane() % 4 * 2;
      const int begin = after - p.window - first_key, end = (C::CAUSAL ? after : work.length) - first_key;
#pragma unroll
      for (int i = 0; i < C::KEYS / 4; ++i)
        if (const int key = i / 2 * 8 + i % 2; key < begin || key >= end)
          scores[i / 2 * 4 + 2 * row + i % 2] = -INFINITY;
    }
  }

  // Turns scores into terms. It leaves the values alone, so a GEMM may be adding to them.
  __device__ void exponentiate(Scores& scores, float scale) {
    float most[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < C::KEYS / 2; ++i) most[i % 4] = fmaxf(most[i % 4], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest = fmaxf(most[2 * row], most[2 * row + 1]);
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
      const float new_peak = fmaxf(peak[row], __fmul_rn(largest, scale));
      decay[row] = fast_exp2(peak[row] - new_peak);
      peak[row] = new_peak, total[row] = __fmul_rn(total[row], decay[row]);
    }
#pragma unroll
    for (int i = 0; i < C::KEYS / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -peak[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
    }
  }

  // Far into a sequence, a tile seldom has a new peak for any of a warp's rows.
  __device__ void rescale() {
    if (__any_sync(~0u, decay[0] < 1 || decay[1] < 1))
#pragma unroll
      for (int i = 0; i < C::DIM / 2; ++i) values[i] *= decay[i / 2 % 2];
  }

  // The accumulators of one GEMM lie as the next one's A operand does.
  __device__ static void round(const Scores& scores, Terms& terms) {
#pragma unroll
    for (int i = 0; i < C::KEYS / 4; ++i) terms[i] = pack(scores[2 * i], scores[2 * i + 1]);
  }

  __device__ void sum_over_lanes() {
#pragma unroll
    for (float& sum : total) sum += __shfl_xor_sync(~0u, sum, 1), sum += __shfl_xor_sync(~0u, sum, 2);
  }
};

}  // namespace mirgemm
