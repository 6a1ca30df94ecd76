// Norms and RoPE at one position. A warp takes a vector, and a lane some pairs of its features. Every rounding is
// spelled out, so that all kernels that use this give the same bits.
#pragma once

#include "decode_params.cuh"

namespace mirgemm {

template <class C>
class Rope {
  static constexpr int PAIRS = C::DIM / 64;

  float cos[PAIRS], sin[PAIRS];
  float query_factor = 1;

 public:
  struct Vector {
    float2 x[PAIRS], weights[PAIRS];
  };

  // Needs nothing from the previous kernel.
  __device__ Rope(const Params& p, int position) {
    if constexpr (C::QUERY_PERIOD > 0)
      query_factor = fmaf(p.query_beta, __logf(1 + max(position, 0) / C::QUERY_PERIOD), 1);
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      cos[i] = 1, sin[i] = 0;
      if (const int pair = 32 * i + lane(); pair < C::TURNING) {
        // Whole turns are taken off in double precision, which leaves an angle that the fast functions get right.
        const double turns = __dmul_rn(__fmul_rn(position, p.frequencies[pair]), 0.15915494309189535);
        __sincosf((turns - rint(turns)) * 6.283185307179586, &sin[i], &cos[i]);
        cos[i] = __fmul_rn(cos[i], p.rope_scale), sin[i] = __fmul_rn(sin[i], p.rope_scale);
      }
    }
  }

  // `head` counts the heads of this kind.
  __device__ static Vector load(const Params& p, int64_t row, int kind, int head) {
    const bf16* from = kind == QUERY ? p.q + row * p.q_stride + head * C::QUERY_STEP
                       : kind == KEY ? p.k + row * p.k_stride + head * C::DIM
                                     : p.v + row * p.v_stride + head * C::DIM;
    const float* weight = kind == QUERY ? p.q_weight : p.k_weight;
    Vector vector;
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const int2 at = features(i);
      vector.x[i] = {__ldcg(from + at.x), __ldcg(from + at.y)};
      vector.weights[i] = C::QK_NORM && kind != VALUE ? float2{weight[at.x], weight[at.y]} : float2{1, 1};
    }
    return vector;
  }

  // Calls `put(feature, result)`. `inverse_scale` is that of the pages, for a key or a value.
  template <class Put>
  __device__ void apply(const Params& p, int kind, const Vector& vector, float inverse_scale, Put put) const {
    float factor = kind == QUERY ? query_factor : inverse_scale;
    if (kind == VALUE ? C::VALUE_NORM : C::QK_NORM) factor = __fmul_rn(factor, inverse_rms(vector.x, p.eps));
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const float a = __fmul_rn(vector.x[i].x, __fmul_rn(factor, vector.weights[i].x));
      const float b = __fmul_rn(vector.x[i].y, __fmul_rn(factor, vector.weights[i].y));
      const int2 at = features(i);
      put(at.x, kind == VALUE ? a : fmaf(a, cos[i], -__fmul_rn(b, sin[i])));
      put(at.y, kind == VALUE ? b : fmaf(b, cos[i], __fmul_rn(a, sin[i])));
    }
  }

 private:
  // The features that stay are paired too, and turn by no angle.
  __device__ static int2 features(int i) {
    const int pair = 32 * i + lane();
    return C::TURNING == C::DIM / 2 || pair < C::TURNING ? int2{pair, pair + C::TURNING}
                                                         : int2{pair + C::TURNING, pair + C::DIM / 2};
  }

  __device__ static float inverse_rms(const float2 (&x)[PAIRS], float eps) {
    float squares = 0;
#pragma unroll
    for (const float2& pair : x) squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
#pragma unroll
    for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
    return rsqrtf(fmaf(squares, 1.0f / C::DIM, eps));
  }
};

}  // namespace mirgemm
