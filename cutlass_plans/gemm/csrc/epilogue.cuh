// The arithmetic of both epilogues. Every rounding is spelled out, so that all kernels give the same bits.
#pragma once

#include "schedule.cuh"

namespace mirgemm {

// A packed row's scale and bias.
struct alignas(8) Affine {
  float scale, bias;

  __device__ static Affine of(const Params& p, const Work& work, int row_in_tile) {
    const int64_t row = int64_t(work.expert) * p.rows + min(work.first_row + row_in_tile, p.rows - 1);
    return {p.column_scale ? p.column_scale[row] : 1.f, p.bias ? p.bias[row] : 0.f};
  }

  __device__ float operator()(float sum, float factor) const { return __fmaf_rn(sum * factor, scale, bias); }
};

// The factor of each token's sums: its scale with FP8 inputs, and else a constant. The scales are loaded before the
// mainloop, by the THREADS threads that then share them.
template <class T, int THREADS>
struct TokenScales {
  static constexpr int HELD = T::FP8 ? (T::TOKENS + THREADS - 1) / THREADS : 0;

  float held[HELD ? HELD : 1];

  __device__ void load(const Params& p, const Work& work) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) held[i] = __ldcg(p.token_scale + work.first_token + min(mine(i), work.tokens - 1));
  }

  // A barrier must follow.
  __device__ void share() const {
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      if (mine(i) < T::TOKENS) shared()[mine(i)] = held[i];
  }

  __device__ float of(int token) const { return T::FP8 ? shared()[token] : T::Format::BF16_GAIN; }

  // Of an even token and the next.
  __device__ float2 of_pair(int token) const {
    return T::FP8 ? *reinterpret_cast<const float2*>(shared() + token) : float2{of(token), of(token)};
  }

 private:
  __device__ static int mine(int i) { return i * THREADS + threadIdx.x % THREADS; }
  __device__ static float* shared() {
    const auto all = reinterpret_cast<float*>(shared_memory() + T::PIPELINE_BYTES + T::STAGING_BYTES);
    return all + threadIdx.x / THREADS * T::TOKENS;
  }
};

__device__ inline float apply_gate(const Gate& c, float gate, float up) {
  const float g = fminf(gate, c.limit);
  const float z = __fmul_rn(g, __fmaf_rn(__fmul_rn(c.cubic, g), g, c.linear));
  const float activated = __fdividef(g, __fadd_rn(1.f, __expf(-z)));
  return __fmul_rn(activated, __fadd_rn(fminf(fmaxf(up, -c.limit), c.limit), c.offset));
}

__device__ inline uint32_t round_pair(float low, float high) { return as_bits(__floats2bfloat162_rn(low, high)); }

template <int THREADS>
__device__ void synchronize(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

}  // namespace mirgemm
