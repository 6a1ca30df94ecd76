// The arithmetic that the prefill kernel and the deterministic decode kernel must have in common, bit for bit.
#pragma once

#include <cstdint>

namespace mirgemm {

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline uint32_t pack(float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// The E4M3 values in bytes LOW and HIGH of `word` as BF16, exactly. Their NaN becomes 480, so any bytes give finite
// values.
//
//     the byte, sign-extended   ssssssss seeeemmm
//     shifted by 4 and masked   s0000eee emmm0000   the value times 2^-120, also if it is subnormal
template <int LOW, int HIGH>
__device__ uint32_t to_bf16(uint32_t word) {
  constexpr uint32_t SIGN_EXTEND = 0x8080 + 0x1100 * HIGH + 0x11 * LOW, TWO_TO_120 = 0x7B807B80;
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(SIGN_EXTEND));
  word = word << 4 & 0x87F087F0;
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(TWO_TO_120));
  return word;
}

// Adds the next KV split's sums to those of the splits before it.
class Merge {
  float decay, weight;

 public:
  // Raises `peak` to that of both.
  __device__ Merge(float& peak, float next_peak) {
    const float both = fmaxf(peak, next_peak);
    decay = fast_exp2(peak - both), weight = fast_exp2(next_peak - both), peak = both;
  }

  __device__ void operator()(float& sum, float next) const { sum = fmaf(sum, decay, __fmul_rn(next, weight)); }
};

// What turns a row's weighted values into its result. The sink joins the denominator here, and so only once.
__device__ inline float final_factor(float peak, float total, float sink, float value_scale) {
  return total == 0 ? 0 : __fdividef(value_scale, total + fast_exp2(sink - peak));
}

}  // namespace mirgemm
