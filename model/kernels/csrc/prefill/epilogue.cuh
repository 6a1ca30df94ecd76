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

  // The splits of one work are in neighbouring blocks.
  __device__ float* partial(int split, int row) const {
    return p.partials + ((blockIdx.x - work.split + split) * S::ROWS + row) * PITCH;
  }

  // The sink joins the denominator here, and so only once.
  __device__ float factor_of(int row, float peak, float total) const {
    const float sink = __ldg(p.sinks + head(row)), scale = __ldg(p.kv_scales + 2 * work.kv_head + VALUE);
    return total == 0 ? 0 : __fdividef(scale, total + fast_exp2(sink - peak));
  }

  // The counter wraps to zero with the last arrival.
  __device__ bool arrives_last() const {
    S::sync_consumers();
    int last = 0;
    if (threadIdx.x == 0) {
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                   : "=r"(last)
                   : "l"(p.arrivals + blockIdx.x - work.split), "r"(work.splits - 1)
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
        const float new_peak = fmaxf(peak, weights[i].x);
        const float decay = fast_exp2(peak - new_peak), weight = fast_exp2(weights[i].x - new_peak);
        const auto add = [&](float& sum, float term) { sum = fmaf(sum, decay, __fmul_rn(term, weight)); };
        peak = new_peak, add(total, weights[i].y);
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
