// FP8 tensor cores keep about 14 bits of a sum, and so lose the products that are far smaller than it. So a long K is
// taken in runs. During each, most of the earlier runs' sum is set aside, and afterwards it is added again in FP32.
//
// The widest tiles have room for only a byte of each sum. That loses nothing: the rest stays in the accumulator.
#pragma once

#include "tile.cuh"

namespace mirgemm {

constexpr int RUN_K_BLOCKS = 64;

template <class T>
struct Aside {
  static constexpr float UNIT = 0x1p14f;  // brings sums of E4M3 products into the range of E5M2

  uint32_t quads[T::WARP_TILES][T::OCTETS];  // four E5M2 each

  __device__ void take_from(typename T::Accumulators& sums) {
#pragma unroll
    for (int m = 0; m < T::WARP_TILES; ++m)
#pragma unroll
      for (int i = 0; i < T::OCTETS; ++i) {
        const float* sum = sums[m] + 4 * i;
        quads[m][i] = __nv_fp8x4_e5m2(float4{sum[0] / UNIT, sum[1] / UNIT, sum[2] / UNIT, sum[3] / UNIT}).__x;
      }
    add_to(sums, -UNIT);
  }

  // An E5M2 is the high byte of an FP16.
  __device__ void add_to(typename T::Accumulators& sums, float factor = UNIT) const {
#pragma unroll
    for (int m = 0; m < T::WARP_TILES; ++m)
#pragma unroll
      for (int i = 0; i < 2 * T::OCTETS; ++i) {
        const uint32_t halves = pick_bytes(quads[m][i / 2], 0, i % 2 ? 0x3424 : 0x1404);
        const float2 pair = __half22float2(bit_cast<__half2_raw>(halves));
        sums[m][2 * i] = __fmaf_rn(pair.x, factor, sums[m][2 * i]);
        sums[m][2 * i + 1] = __fmaf_rn(pair.y, factor, sums[m][2 * i + 1]);
      }
  }
};

}  // namespace mirgemm
