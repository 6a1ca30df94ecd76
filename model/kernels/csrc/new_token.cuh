// Norms and RoPE for the one new token of a sequence. A warp takes a vector, and a lane some pairs of its features.
#pragma once

#include "decode_params.cuh"

namespace mirgemm {

template <class C>
struct NewToken {
  static constexpr int PAIRS = C::DIM / 64, ROUNDS = (C::HEADS + 2 + C::WARPS - 1) / C::WARPS;
  static constexpr int KEY = C::HEADS, VALUE = C::HEADS + 1;

  float cos[PAIRS], sin[PAIRS];
  float query_factor = 1;  // applied before the queries are rounded to BF16, as it is in a prefill

  // Needs nothing from the previous kernel.
  __device__ NewToken(const Params& p, int position) {
    if constexpr (C::QUERY_PERIOD > 0) query_factor += p.query_beta * __logf(1 + max(position, 0) / C::QUERY_PERIOD);
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      cos[i] = 1, sin[i] = 0;
      if (const int pair = 32 * i + lane(); pair < C::TURNING) {
        // Whole turns are taken off in double precision, which leaves an angle that the fast functions get right.
        const double turns = __fmul_rn(position, p.frequencies[pair]) * 0.15915494309189535;
        __sincosf((turns - rint(turns)) * 6.283185307179586, &sin[i], &cos[i]);
        cos[i] *= p.rope_scale, sin[i] *= p.rope_scale;
      }
    }
  }

  __device__ void prepare(const Params& p, const bf16* q, const bf16* k, const bf16* v, Shared<C>& shared) const {
    float2 x[ROUNDS][PAIRS], weights[ROUNDS][PAIRS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int vector = min(round * C::WARPS + warp(), VALUE);
      const bf16* from = vector < KEY ? q + vector * C::QUERY_STEP : vector == KEY ? k : v;
      const float* weight = vector < KEY ? p.q_weight : p.k_weight;
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) {
        const int2 at = features(i);
        x[round][i] = {__ldcg(from + at.x), __ldcg(from + at.y)};
        weights[round][i] = C::QK_NORM && vector != VALUE ? float2{weight[at.x], weight[at.y]} : float2{1, 1};
      }
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int vector = round * C::WARPS + warp();
      if (vector > VALUE) break;
      float factor = (vector == VALUE ? C::VALUE_NORM : C::QK_NORM) ? inverse_rms(x[round], p.eps) : 1;
      if (vector < KEY) factor *= query_factor;
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) {
        const float a = x[round][i].x * factor * weights[round][i].x, b = x[round][i].y * factor * weights[round][i].y;
        const int2 at = features(i);
        shared.vectors[vector][at.x] = vector == VALUE ? a : a * cos[i] - b * sin[i];
        shared.vectors[vector][at.y] = vector == VALUE ? b : b * cos[i] + a * sin[i];
      }
    }
  }

 private:
  // The features that stay are paired too, and turn by no angle.
  __device__ static int2 features(int i) {
    const int pair = 32 * i + lane();
    return pair < C::TURNING ? int2{pair, pair + C::TURNING} : int2{pair + C::TURNING, pair + C::DIM / 2};
  }

  __device__ static float inverse_rms(const float2 (&x)[PAIRS], float eps) {
    float squares = 0;
#pragma unroll
    for (const float2& pair : x) squares += pair.x * pair.x + pair.y * pair.y;
#pragma unroll
    for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
    return rsqrtf(squares / C::DIM + eps);
  }
};

}  // namespace mirgemm
