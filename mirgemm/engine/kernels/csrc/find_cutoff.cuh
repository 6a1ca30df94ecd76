// A block finds one row's cutoff without sorting. It makes a histogram of the logits in a range, and narrows the range
// to the bin in which the cutoff lies. Weights are summed as integers, so no order of the atomics changes a result.
#pragma once

#include <cuda/std/limits>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "pdl.cuh"

namespace mirgemm {

struct Policy {  // the twin of `POLICY` in ../policy.py
  uint32_t seed[2];
  int position, top_k;
  float scale, top_p, min_p_gap;
  int filters;
};

struct Params {
  float* cutoffs;
  const float* logits;
  const Policy* policies;
  int64_t stride;
  int vocab_size;
};

constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();
constexpr float kLargestLogit = 1e30f;
constexpr float kUnit = 0x1p40f;  // the weight of the largest logit. A million of them fit in 64 bits.

struct Range {
  float low = kInfinity, high = -kInfinity;

  __device__ Range with(Range other) const { return {fminf(low, other.low), fmaxf(high, other.high)}; }
  __device__ bool has(float value) const { return low <= value && value <= high; }
};

template <class Config>
struct Selector {
  static constexpr int kBins = Config::THREADS;  // each thread has one
  static constexpr int kLoads = 16;              // that a thread has in flight
  static constexpr int kListed = 4096;
  using Reduce = cub::BlockReduce<Range, Config::THREADS>;
  using Scan = cub::BlockScan<uint64_t, Config::THREADS, cub::BLOCK_SCAN_WARP_SCANS>;

  // All of this is in shared memory.
  typename Reduce::TempStorage reduce;
  typename Scan::TempStorage scan;
  uint32_t low_words[kBins], high_words[kBins];  // of each bin's weight: only 32-bit atomics are native here
  float list[kListed];                           // the chosen bin's logits, if they fit
  int listed, chosen;
  uint64_t above_chosen;
  float low, high;

  // Visits the logits as every kernel reads them: see `tamed` in ../blocks.py.
  template <class Visit>
  static __device__ void for_each(const float* values, int count, Visit visit) {
    for (int first = threadIdx.x; first < count; first += kLoads * Config::THREADS) {
      float held[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int index = first + i * Config::THREADS;
        held[i] = index < count ? values[index] : -kInfinity;
      }
#pragma unroll
      for (float value : held) {
        if (value > -kInfinity) visit(fminf(fmaxf(value, -kLargestLogit), kLargestLogit));
      }
    }
  }

  // The union of all threads' ranges.
  __device__ Range joined(Range own) {
    own = Reduce(reduce).Reduce(own, [](Range a, Range b) { return a.with(b); });
    if (threadIdx.x == 0) low = own.low, high = own.high;
    __syncthreads();
    return {low, high};
  }

  __device__ void add(int bin, uint64_t weight) {
    const uint32_t low_word = weight;
    const bool carries = low_word && atomicAdd(low_words + bin, low_word) + low_word < low_word;
    if (const uint32_t high_word = (weight >> 32) + carries) atomicAdd(high_words + bin, high_word);
  }

  // The largest logit at which the weights, summed from the top down, reach `count` plus `share` of their total.
  // Logits outside `range` take no part, and one weighs exp((logit - top) * scale).
  __device__ float select(const float* values, int size, Range range, float scale, int count, float share) {
    const float top = range.high;
    uint64_t missing = 0;  // the weight that the logits in the range must still give
    while (range.low < range.high) {
      // The root of the factor is finite for any range. The two ends are in different bins, so the range shrinks.
      const float root = sqrtf(kBins) / sqrtf(range.high - range.low);
      const auto bin_of = [&](float value) { return min(int((range.high - value) * root * root), kBins - 1); };
      low_words[threadIdx.x] = high_words[threadIdx.x] = 0;
      __syncthreads();
      for_each(values, size, [&](float value) {
        if (range.has(value)) add(bin_of(value), __float2ull_rn(__expf((value - top) * scale) * kUnit));
      });
      __syncthreads();

      const uint64_t weight = uint64_t(high_words[threadIdx.x]) << 32 | low_words[threadIdx.x];
      uint64_t above, total;
      Scan(scan).ExclusiveSum(weight, above, total);
      if (!missing)
        missing = max(min(__double2ull_ru(count * double(kUnit) + share * double(total)), 1ull * total), 1ull);
      if (above < missing && missing <= above + weight) chosen = threadIdx.x, above_chosen = above, listed = 0;
      __syncthreads();

      missing -= above_chosen;
      const int bin = chosen;
      const bool lists = size > kListed;
      Range own;
      for_each(values, size, [&](float value) {
        if (!range.has(value) || bin_of(value) != bin) return;
        own = own.with({value, value});
        if (const int place = lists ? atomicAdd(&listed, 1) : kListed; place < kListed) list[place] = value;
      });
      range = joined(own);
      if (lists && listed <= kListed) values = list, size = listed;
    }
    return range.low;
  }
};

template <class Config>
__device__ void find_cutoff(const Params& params) {
  __shared__ Selector<Config> selector;
  pdl_launch_dependents();
  pdl_wait();
  const Policy policy = params.policies[blockIdx.x];
  const float* row = params.logits + blockIdx.x * params.stride;
  float cutoff = -kInfinity;
  if (policy.filters) {
    Range range;
    selector.for_each(row, params.vocab_size, [&](float value) { range = range.with({value, value}); });
    range = selector.joined(range);
    if (policy.top_k) range.low = selector.select(row, params.vocab_size, range, 0, policy.top_k, 0);
    if (policy.top_p < 1) range.low = selector.select(row, params.vocab_size, range, policy.scale, 0, policy.top_p);
    if (range.high > -kInfinity) cutoff = fmaxf(range.low, range.high - policy.min_p_gap);
  }
  if (threadIdx.x == 0) params.cutoffs[blockIdx.x] = cutoff;
}

}  // namespace mirgemm
