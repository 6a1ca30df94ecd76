// A deterministic row's KV splits, merged in order, whether one block has summed them all or each has its own.
#pragma once

#include "tile.cuh"

namespace mirgemm {

// A lane has the features and heads that it has in `SplitSoftmax`.
template <class C>
class Result {
  static constexpr int SLICES = SplitSoftmax<C>::SLICES, THREADS = 32 * C::WARPS;
  using Partials = Partial[SLICES][2];

  Partials all;

 public:
  __device__ Result() {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; ++i) all[i / 2][i % 2] = {{}, NO_PEAK, 0};
  }

  __device__ void add(const Partials& split) {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; ++i) {
      Partial& sum = all[i / 2][i % 2];
      const Partial& next = split[i / 2][i % 2];
      const Merge merge(sum.peak, next.peak);
      merge(sum.values.x, next.values.x), merge(sum.values.y, next.values.y), merge(sum.total, next.total);
    }
  }

  // Leaves this block's split in memory. The last of the `used` splits to arrive takes them all, and returns true.
  __device__ bool gather(const Params& p, unsigned used) {
    const int heads = blockIdx.y * gridDim.x + blockIdx.x;
    const auto at = [&](int split, int i) {
      return reinterpret_cast<float4*>(p.partials + ((heads * C::SPLITS + split) * 2 * SLICES + i) * THREADS) +
             threadIdx.x;
    };
    const bool is_real = lane() % 4 * 2 < C::HEADS;
#pragma unroll
    for (int i = 0; i < 2 * SLICES; ++i)
      if (is_real) *at(blockIdx.z, i) = reinterpret_cast<const float4&>(all[i / 2][i % 2]);
    __syncthreads();
    const unsigned others = __popc(used) - 1;  // the counter wraps to zero with the last arrival
    unsigned before = ~0u;
    if (threadIdx.x == 0)
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(p.arrivals + heads), "r"(others)
                   : "memory");
    if (!__syncthreads_or(before == others)) return false;

    constexpr int BATCH = 4;  // splits at once, to hide the way to L2
    *this = {};
#pragma unroll 1
    for (unsigned left = is_real ? used : 0; left;) {
      Partials next[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j, left &= left - 1)
#pragma unroll
        for (int i = 0; i < 2 * SLICES; ++i) {
          const float4 one = left ? __ldcg(at(__ffs(left) - 1, i)) : float4{0, 0, NO_PEAK, 0};
          next[j][i / 2][i % 2] = {{one.x, one.y}, one.z, one.w};
        }
#pragma unroll
      for (const Partials& split : next) add(split);
    }
    return true;
  }

  __device__ void write(bf16* out, const float (&sinks)[2], float value_scale) const {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; ++i)
      if (const int head = lane() % 4 * 2 + i % 2; head < C::HEADS) {
        const Partial& sum = all[i / 2][i % 2];
        const float factor = final_factor(sum.peak, sum.total, sinks[i % 2], value_scale);
        out[head * C::DIM + SplitSoftmax<C>::feature(i / 2, 0)] = sum.values.x * factor;
        out[head * C::DIM + SplitSoftmax<C>::feature(i / 2, 1)] = sum.values.y * factor;
      }
  }
};

}  // namespace mirgemm
