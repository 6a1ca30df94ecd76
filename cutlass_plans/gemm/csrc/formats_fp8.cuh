// The formats as they are packed for FP8 tensor cores. A lane holds 16 neighbours along K of rows g and g + 8, so it
// needs one scale for each row: see `weights/layout.py`. `weights/fp8_recoding.py` is the reference.
//
// `to_e4m3` makes the A fragment of instruction j, which takes 32 of K. `dequantize` serves small M with BF16 inputs.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "formats.cuh"

namespace mirgemm {

// Each of the selector's four low nibbles picks one of the eight bytes. `__byte_perm` would mask the selector first.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (mask & chosen) | (~mask & others), in one instruction.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xD8;" : "=r"(result) : "r"(others), "r"(chosen), "r"(mask));
  return result;
}

template <int WORDS, int K_BLOCKS = 1, int OF_A_LANE = WORDS>
struct Fp8Policy : Policy<WORDS, K_BLOCKS> {
  static constexpr bool FOR_FP8 = true;
  static constexpr int LANE_WORDS = OF_A_LANE;

  // The four lanes of a row share its words in the order of K.
  __device__ static int first_word(int t) {
    return WORDS == LANE_WORDS ? 0 : t * (WORDS / LANE_WORDS) / 4 * LANE_WORDS;
  }
};

// FP8 tensor cores read these codes from shared memory.
template <int WORDS, int K_BLOCKS>
struct E4m3ForFp8 : Fp8Policy<WORDS, K_BLOCKS> {
  // Two neighbours along K are the same byte of two words.
  __device__ static __nv_bfloat162 placed(const uint32_t* codes, int slice, int reg) {
    const uint32_t* even = codes + slice / 2 * 4 + reg % 2;
    return place_e4m3(pick_bytes(even[0], even[2], 0x4000 + 0x1010 * (slice % 2 * 2 + reg / 2)));
  }
};

struct Fp8ForFp8 : E4m3ForFp8<0, 1> {
  __device__ static void dequantize(const uint32_t* codes, const uint32_t*, int slice, Fragment& a) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) a[reg] = Fp8::scaled(placed(codes, slice, reg));
  }
};

struct Fp8BlockForFp8 : E4m3ForFp8<2, 2> {
  static constexpr bool SCALES_SUMS = true;

  __device__ static void dequantize(const uint32_t* codes, const uint32_t* scales, int slice, Fragment& a) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) a[reg] = Fp8Block::scaled(placed(codes, slice, reg), scales, reg);
  }

  // The scales of rows g and g + 8.
  __device__ static float2 factors(const uint32_t* scales) {
    const float2 high = __bfloat1622float2(as_pair(scales[0])), low = __bfloat1622float2(as_pair(scales[1]));
    return {(high.x + low.x) * 0x1p-120f, (high.y + low.y) * 0x1p-120f};
  }
};

// A scale is the byte 2u + r. The block's magnitudes 0.5, 1, 2 and 4 are the E4M3 bytes u, u + 8, u + 16 and u + 24.
// Those of 1.5, 3 and 6 are 4 + r further on than those of 1, 2 and 4.
template <int GROUP>
struct E2m1ForFp8 : Fp8Policy<32 / GROUP, 1, 1> {
  static constexpr float BF16_GAIN = 128;

  // Which byte of its half of the word is this lane's.
  __device__ static uint32_t byte() { return threadIdx.x % 4 * 16 / GROUP % 2; }

  __device__ static void to_e4m3(const uint32_t* codes, const uint32_t* scales, int j, Fragment& a) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // The table of the eight magnitudes is half of (2u + r) + (none, 0, 16, 25, 32, 41, 48, 57), byte by byte. The
      // halving leaves stray top bits, which the signs replace.
      const uint32_t scale = pick_bytes(scales[0], 0, 0x4440 + 2 * row + byte());
      const uint32_t low = scale * (0x01010100 / 2) + 0x19100000 / 2, high = (scale * 0x01010101 + 0x39302920) / 2;
      // A sign is the top bit of a nibble, and so of a byte in the word or in the word moved up by a nibble.
      const uint32_t word = codes[2 * j + row], magnitudes = word & 0x77777777;
      a[row] = select_bits(0x80808080, pick_bytes(word << 4, word, 0x5140), pick_bytes(low, high, magnitudes));
      a[2 + row] =
          select_bits(0x80808080, pick_bytes(word << 4, word, 0x7362), pick_bytes(low, high, magnitudes >> 16));
    }
  }

  // As in `formats.cuh`, a code seem -> s000000e em000000, and a scale eeeemmmr -> 01111eee emmm0000. The signs of a
  // byte's two codes are first copied 6 bits up, with rotation, so that one more shift places both sign and magnitude.
  __device__ static void dequantize(const uint32_t* codes, const uint32_t* scales, int slice, Fragment& a) {
    const uint32_t scale = mask_and_set(__funnelshift_r(scales[0], scales[0], 8 * byte() - 3), 0x07F007F0, 0x78007800);
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) {
      const uint32_t word = codes[slice / 2 * 2 + reg % 2], up = 6 - 4 * (slice % 2 * 2 + reg / 2);
      const uint32_t spread = select_bits(slice % 2 ? 0x00220022 : 0x22002200, __funnelshift_l(word, word, 6), word);
      const uint32_t placed = slice % 2 ? __funnelshift_l(spread, spread, up) : spread << up;
      a[reg] = as_bits(__hmul2_rn(as_pair(placed & 0x81C081C0), of_register(scale, reg)));
    }
  }
};

using Nvfp4ForFp8 = E2m1ForFp8<16>;
using Mxfp4ForFp8 = E2m1ForFp8<32>;

template <int GROUP, ZeroPoints ZEROS, class Base = Int4<GROUP, ZEROS>>
struct Int4ForFp8 : Fp8Policy<Base::SCALE_WORDS, Base::RECORD_K_BLOCKS, Base::FIELDS> {
  // By way of FP16, the only pairs that Hopper converts to E4M3. The two codes of a byte become the subnormals
  // q 2^-24 and q 2^-20, and then exactly (q - z) 2^-9. The scale makes up for that factor.
  __device__ static void to_e4m3(const uint32_t* codes, const uint32_t* fields, int j, Fragment& a) {
    const __half2 scales = __hmul2_rn(as_halves(fields[0]), __float2half2_rn(0x1p9f));
    const __half2 second = as_halves(fields[Base::FIELDS - 1]);
    const __half2 zeros = ZEROS == ZeroPoints::Integer ? second : __float2half2_rn(136);  // 128 + z
    const __half2 offsets = __hfma2(zeros, __float2half2_rn(-0x1p-9f), __float2half2_rn(128 * 0x1p-9f));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto of_row = [&](__half2 rows) { return row ? __high2half2(rows) : __low2half2(rows); };
      // Unlike a second mask, the subtraction leaves the busiest unit alone.
      const uint32_t low = codes[2 * j + row] & 0x0F0F0F0F, high = codes[2 * j + row] - low;
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // Byte i of `low` and of `high`, each under a zero: the selector 8 repeats the top bit of `low`'s first byte.
        const __half2 subnormals = bit_cast<__half2_raw>(pick_bytes(low, high, 0x8480 + 0x0101 * i));
        const __half2 centred = __hfma2(subnormals, __floats2half2_rn(0x1p15f, 0x1p11f), of_row(offsets));
        const __half2 values = ZEROS == ZeroPoints::Float ? __hfma2(centred, of_row(scales), of_row(second))
                                                          : __hmul2_rn(centred, of_row(scales));
        pairs[i] = __nv_cvt_halfraw2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3);
      }
      a[row] = pairs[0] | pairs[1] << 16, a[2 + row] = pairs[2] | pairs[3] << 16;
    }
  }

  __device__ static void dequantize(const uint32_t* codes, const uint32_t* fields, int slice, Fragment& a) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg)
      a[reg] = Base::scaled(codes[slice / 2 * 2 + reg % 2] >> (slice % 2 * 8 + reg / 2 * 4), fields, reg);
  }

 private:
  __device__ static __half2 as_halves(uint32_t pair) { return __float22half2_rn(__bfloat1622float2(as_pair(pair))); }
};

}  // namespace mirgemm
