// Writes the result. KV splits leave their partial softmaxes in memory, and the last to arrive merges them in order.
#pragma once

#include "softmax.cuh"

namespace mirgemm {

template <class C>
struct Epilogue {
  using S = Shared<C>;
  static constexpr int PITCH = C::DIM + 8;  // a partial row: values, peak, total, and padding to whole sectors

  const Params& p;
  const Work& work;

  __device__ void store(const Softmax<C>& softmax) const {
    const bool odd = lane() % 2;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float factor = factor_of(own_row(row), softmax.peak[row], softmax.total[row]);
      const bool is_real = own_row(row) < work.tokens * C::GROUP;
      // Two lanes trade pairs of features, so that each has 4 neighbours and a row's lanes fill a sector.
      bf16* to = out(own_row(row)) + 8 * odd + lane() % 4 / 2 * 4;
#pragma unroll
      for (int i = 0; i < C::DIM / 16; ++i) {
        const float* x = softmax.values + 8 * i + 2 * row;
        const uint32_t low = pack(x[0] * factor, x[1] * factor), high = pack(x[4] * factor, x[5] * factor);
        const uint32_t traded = __shfl_xor_sync(~0u, odd ? low : high, 1);
        if (is_real) *reinterpret_cast<uint2*>(to + 16 * i) = odd ? uint2{traded, high} : uint2{low, traded};
      }
    }
  }

  // For fixed splits that this block takes one after another. Each thread merges its sums with those that it has left
  // in memory, and leaves them there again unless they are complete.
  __device__ bool carry(Softmax<C>& softmax) const {
    const bool has_rows = 16 * warp() < work.tokens * C::GROUP;
    float *x = softmax.values, *peak = softmax.peak, *total = softmax.total;
    float& kept = carried().weights[threadIdx.x];
    if (work.earlier && has_rows) {
      const auto of_lane = [own = kept](int t) { return __shfl_sync(~0u, own, t, 4); };
      float4 weights = {of_lane(0), of_lane(1), of_lane(2), of_lane(3)};
      const Merge low(weights.x, peak[0]), high(weights.y, peak[1]);
      low(weights.z, total[0]), high(weights.w, total[1]);
      peak[0] = weights.x, peak[1] = weights.y, total[0] = weights.z, total[1] = weights.w;
#pragma unroll
      for (int i = 0; i < C::DIM / 2; i += 4) {
        float4 sums = carried().values[i / 4][threadIdx.x];
        low(sums.x, x[i]), low(sums.y, x[i + 1]), high(sums.z, x[i + 2]), high(sums.w, x[i + 3]);
        x[i] = sums.x, x[i + 1] = sums.y, x[i + 2] = sums.z, x[i + 3] = sums.w;
      }
    }
    if (work.later && has_rows) {
      kept = lane() % 4 < 2 ? (lane() % 2 ? peak[1] : peak[0]) : (lane() % 2 ? total[1] : total[0]);
#pragma unroll
      for (int i = 0; i < C::DIM / 2; i += 4)
        carried().values[i / 4][threadIdx.x] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
    return !work.later;
  }

  __device__ void store_split(const Softmax<C>& softmax) const {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (own_row(row) < work.tokens * C::GROUP) {
        auto* to = reinterpret_cast<float2*>(partial(work.split, own_row(row))) + lane() % 4;
#pragma unroll
        for (int i = 0; i < C::DIM / 8; ++i)
          to[4 * i] = {softmax.values[4 * i + 2 * row], softmax.values[4 * i + 2 * row + 1]};
        to[C::DIM / 2] = {softmax.peak[row], softmax.total[row]};
      }
    if (!arrives_last()) return;
#pragma unroll 1
    for (int unit = threadIdx.x; unit < work.tokens * C::GROUP * (C::DIM / 16); unit += S::CONSUMERS)
      merge(unit / (C::DIM / 16), unit % (C::DIM / 16) * 4);
  }

 private:
  __device__ int head(int row) const { return work.kv_head * C::GROUP + unsigned(row) % C::GROUP; }

  __device__ bf16* out(int row) const {
    return p.out + (int64_t(work.first_token + unsigned(row) / C::GROUP) * C::KV_HEADS * C::GROUP + head(row)) * C::DIM;
  }

  __device__ Carried<C>& carried() const {
    static_assert(sizeof(Carried<C>) <= S::ROWS * PITCH * sizeof(float));
    if constexpr (C::CARRIES_IN_SHARED)
      return S::get().carried;
    else
      return *reinterpret_cast<Carried<C>*>(p.partials + blockIdx.x * S::ROWS * PITCH);
  }

  // They follow what the blocks carry.
  __device__ float* partial(int split, int row) const {
    return p.partials + ((C::FIXED * gridDim.x + work.slot + split) * S::ROWS + row) * PITCH;
  }

  __device__ float factor_of(int row, float peak, float total) const {
    return final_factor(peak, total, S::get().sinks[head(row)], S::get().kv_scales[work.kv_head][VALUE]);
  }

  // The counter wraps to zero with the last arrival.
  __device__ bool arrives_last() const {
    S::sync_consumers();
    int last = 0;
    if (threadIdx.x == 0) {
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                   : "=r"(last)
                   : "l"(p.arrivals + work.slot), "r"(work.splits - 1)
                   : "memory");
      last = last == work.splits - 1;
    }
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.s32 %0, 1, 0, p; }"
                 : "+r"(last)
                 : "n"(CONSUMER_BARRIER), "n"(S::CONSUMERS)
                 : "memory");
    return last;
  }

  // Takes 4 features from `feature` on in each quarter of a row, and several splits at once to hide the way to L2.
  __device__ void merge(int row, int feature) const {
    constexpr int BATCH = C::WARPGROUPS == 2 ? 8 : 6;
    float4 sums[4] = {};
    float peak = NO_PEAK, total = 0;
#pragma unroll 1
    for (int first = 0; first < work.splits; first += BATCH) {
      float4 values[BATCH][4] = {};
      float2 weights[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        weights[i] = {NO_PEAK, 0};
        if (const float* from = partial(first + i, row); first + i < work.splits) {
          weights[i] = __ldcg(reinterpret_cast<const float2*>(from + C::DIM));
#pragma unroll
          for (int j = 0; j < 4; ++j)
            values[i][j] = __ldcg(reinterpret_cast<const float4*>(from + j * C::DIM / 4 + feature));
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const Merge add(peak, weights[i].x);
        add(total, weights[i].y);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float4& x = values[i][j];
          add(sums[j].x, x.x), add(sums[j].y, x.y), add(sums[j].z, x.z), add(sums[j].w, x.w);
        }
      }
    }
    const float factor = factor_of(row, peak, total);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      *reinterpret_cast<uint2*>(out(row) + j * C::DIM / 4 + feature) = {pack(sums[j].x * factor, sums[j].y * factor),
                                                                        pack(sums[j].z * factor, sums[j].w * factor)};
  }
};

}  // namespace mirgemm
