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

  __device__ float operator()(float sum) const { return __fmaf_rn(sum, scale, bias); }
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
