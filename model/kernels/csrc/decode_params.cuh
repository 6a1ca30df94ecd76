// The argument of the decode kernel, whose twin is in `decode.py`, and the parts of its shared memory.
#pragma once

#include <cstdint>
#include <cuda_bf16.h>

namespace mirgemm {

using bf16 = __nv_bfloat16;

// A softmax over some keys, for two features: the weighted values, the largest score, and the sum of 2^(score - peak).
struct alignas(16) Partial {
  float2 values;
  float peak, total;
};

struct Params {
  bf16 *out, *pages;
  Partial* partials;   // [row][head block][part][pair of features], where clusters share a sequence
  unsigned* arrivals;  // [row][head block][block of the cluster]: the parts that have been written
  const bf16 *q, *k, *v;
  const int *table, *lengths, *slots;
  const float *frequencies, *sinks, *q_weight, *k_weight;
  int64_t q_stride, k_stride, v_stride, table_stride;
  int window;
  int split;  // blocks of a cluster
  float scale, rope_scale, eps, query_beta;
};

constexpr int PAGE = 16;
constexpr float NO_PEAK = -1e30f;  // finite, so that two of them subtract to 0

template <class C>
struct Shared {
  alignas(16) bf16 vectors[C::HEADS + 2][C::DIM];  // the queries, then the new key and value
  Partial from_blocks[C::HEADS * C::DIM / 2 + C::MAX_SPLIT];
  float2 values[C::WARPS][C::HEADS][C::DIM / 2 + 1];  // the padding spreads the heads over the banks
  float2 weights[C::WARPS][C::HEADS];                 // peak and total
};

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

}  // namespace mirgemm
