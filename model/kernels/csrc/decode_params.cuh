// The argument of the kernels in this folder, whose twin is in `decode.py`.
#pragma once

#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <type_traits>

namespace mirgemm {

using bf16 = __nv_bfloat16;

// A softmax over some keys, for two features: the weighted values, the largest score, and the sum of 2^(score - peak).
struct alignas(16) Partial {
  float2 values;
  float peak, total;
};

struct Params {
  bf16* out;
  void* pages;
  Partial* partials;   // [row][head block][part][pair of features], where clusters share a sequence
  unsigned* arrivals;  // [row][head block][block of the cluster]: the parts that have been written
  const bf16 *q, *k, *v;
  const int *table, *lengths, *slots, *positions;
  const float *frequencies, *sinks, *q_weight, *k_weight, *kv_scales;
  int64_t q_stride, k_stride, v_stride, table_stride;
  int window;
  int split;       // blocks of a cluster
  int prefetched;  // pages of each sequence and KV head that L2 has room for
  float scale, rope_scale, eps, query_beta;
};

constexpr int PAGE = 16;
constexpr float NO_PEAK = -1e30f;  // finite, so that two of them subtract to 0

enum Kind { KEY, VALUE, QUERY };

template <class C>
using Stored = std::conditional_t<C::FP8, __nv_fp8_e4m3, bf16>;  // from a float, E4M3 saturates

// A KV head's part of a page: its keys, and then its values.
template <class C>
__device__ Stored<C>* page_at(const Params& p, int64_t id, int kv_head) {
  return static_cast<Stored<C>*>(p.pages) + (id * C::KV_HEADS + kv_head) * (2 * PAGE * C::DIM);
}

template <class C>
__device__ Stored<C>* slot_at(const Params& p, int slot, int kv_head, int kind) {
  return page_at<C>(p, slot / PAGE, kv_head) + (kind * PAGE + slot % PAGE) * C::DIM;
}

template <class C>
__device__ void prefetch_page(const Params& p, int id, int kv_head) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(page_at<C>(p, id, kv_head)),
               "n"(2 * PAGE * C::DIM * sizeof(Stored<C>)));
}

// What a key or a value is the multiple of its stored number by.
template <class C>
__device__ float scale_of(const Params& p, int kv_head, int kind) {
  return C::FP8 ? __ldg(p.kv_scales + 2 * kv_head + kind) : 1;
}

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

}  // namespace mirgemm
