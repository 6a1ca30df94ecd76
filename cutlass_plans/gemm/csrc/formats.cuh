// A format is a policy: how many words of scales a lane loads for one K block, and how its codes are dequantized to the
// BF16 A fragment of each 16 of K. `weights/layout.py` places the bits, and `weights/recoding.py` is the reference.
#pragma once

#include <cstdint>
#include <cstring>
#include <cuda_bf16.h>

namespace mirgemm {

// Registers 0 and 2 are of row g, 1 and 3 of row g + 8.
using Fragment = uint32_t[4];

template <class To, class From>
__device__ To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

__device__ inline __nv_bfloat162 as_pair(uint32_t bits) { return bit_cast<__nv_bfloat162_raw>(bits); }
__device__ inline uint32_t as_bits(__nv_bfloat162 pair) { return bit_cast<uint32_t>(__nv_bfloat162_raw(pair)); }

// A word of scales has row g in its low half and row g + 8 in its high half. Picking a half costs no instruction.
__device__ inline __nv_bfloat162 of_register(uint32_t rows, int reg) {
  return reg % 2 ? __high2bfloat162(as_pair(rows)) : __low2bfloat162(as_pair(rows));
}

// (word & mask) | ones. Written in C++ with two constants, it would compile to two instructions.
__device__ inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t ones) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(ones));
  return result;
}

// The bits s e e m of a code, set into a BF16 as  s000000e em000000,  are its value times 2^-126, subnormals included.
// Each half of a word holds a code of registers 0 to 3, here a to d, with the signs in capitals:
//
//     A c c c b b b a a a C d D B d d
//
// Rotating by 0, 3 or 6 brings a, b or c into place; B and C come from the other half. The bits of d move by three
// different distances, which one multiplication does without a carry.
__device__ inline void dequantize_e2m1(uint32_t word, uint32_t scales, Fragment& a) {
  const uint32_t placed[4] = {word, __funnelshift_r(word, word, 3), __funnelshift_r(word, word, 6),
                              (word & 0x001B001B) * (1 << 2 | 1 << 7 | 1 << 12)};
#pragma unroll
  for (int reg = 0; reg < 4; ++reg)
    a[reg] = as_bits(__hmul2_rn(as_pair(placed[reg] & 0x81C081C0), of_register(scales, reg)));
}

// A record of scales has WORDS words for rows g and g + 8, and covers K_BLOCKS. Unless a format says otherwise, a lane
// loads them all.
template <int WORDS, int K_BLOCKS = 1>
struct Policy {
  static constexpr int SCALE_WORDS = WORDS, LANE_WORDS = WORDS, RECORD_K_BLOCKS = K_BLOCKS;
  static constexpr bool FOR_FP8 = false;      // it is one of `formats_fp8.cuh`
  static constexpr bool SCALES_SUMS = false;  // with FP8 inputs, a record's scales multiply its sums
  static constexpr float BF16_GAIN = 1;       // with BF16 inputs, the epilogue's factor beside the column scale

  __device__ static int first_word(int) { return 0; }
};

// Not dequantized: the tensor cores read it from shared memory as it lies.
struct Bf16 : Policy<0> {};

// The high byte of each half, seeeemmm -> s0000eee emmm0000, which is the value times 2^-120.
__device__ inline __nv_bfloat162 place_e4m3(uint32_t high_bytes) {
  return as_pair((high_bytes & 0x80008000) | (high_bytes >> 4 & 0x07F007F0));
}

struct Fp8 : Policy<0> {
  __device__ static __nv_bfloat162 placed(const uint32_t* codes, int slice, int reg) {
    return place_e4m3(codes[2 * slice + reg / 2] << (reg % 2 ? 0 : 8));
  }

  __device__ static uint32_t scaled(__nv_bfloat162 code) {
    return as_bits(__hmul2_rn(code, as_pair(0x7B807B80)));
  }  // 2^120

  __device__ static void dequantize(const uint32_t* codes, const uint32_t*, int slice, Fragment& a) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) a[reg] = scaled(placed(codes, slice, reg));
  }
};

// A float32 scale for 128 of K comes as two BF16 terms, high and low. One term would put the same error, of up to
// 2^-8, on every weight of a block. With two, the only error that counts is the rounding of each weight.
struct Fp8Block : Policy<2, 2> {
  __device__ static uint32_t scaled(__nv_bfloat162 code, const uint32_t* scales, int reg) {
    return as_bits(__hfma2(code, of_register(scales[0], reg), __hmul2_rn(code, of_register(scales[1], reg))));
  }

  __device__ static void dequantize(const uint32_t* codes, const uint32_t* scales, int slice, Fragment& a) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg) a[reg] = scaled(Fp8::placed(codes, slice, reg), scales, reg);
  }
};

struct Nvfp4 : Policy<2> {
  // A scale eeeeemmm -> 0111eeee emmm0000.
  __device__ static void dequantize(const uint32_t* codes, const uint32_t* scales, int slice, Fragment& a) {
    const uint32_t word = scales[slice / 2];
    dequantize_e2m1(codes[slice], mask_and_set(slice % 2 ? word >> 4 : word << 4, 0x0FF00FF0, 0x70007000), a);
  }
};

struct Mxfp4 : Policy<1> {
  // A scale eeeeeeee -> 0eeeeeee e0000000.
  __device__ static void dequantize(const uint32_t* codes, const uint32_t* scales, int slice, Fragment& a) {
    dequantize_e2m1(codes[slice], (slice / 2 ? scales[0] >> 1 : scales[0] << 7) & 0x7F807F80, a);
  }
};

enum class ZeroPoints { None, Integer, Float };

template <int GROUP, ZeroPoints ZEROS, int GROUP_FIELDS = ZEROS == ZeroPoints::None ? 1 : 2>
struct Int4 : Policy<(GROUP < 64 ? 64 / GROUP : 1) * GROUP_FIELDS, (GROUP > 64 ? GROUP / 64 : 1)> {
  static constexpr int FIELDS = GROUP_FIELDS;

  // The low nibble of each half, qqqq -> 01000011 0000qqqq, which is 128 + q.
  __device__ static uint32_t scaled(uint32_t nibbles, const uint32_t* fields, int reg) {
    const auto raised = as_pair(mask_and_set(nibbles, 0x000F000F, 0x43004300));
    const auto scale = of_register(fields[0], reg), second = of_register(fields[FIELDS - 1], reg);
    const auto centred = __hsub2_rn(raised, ZEROS == ZeroPoints::Integer ? second : as_pair(0x43084308));  // 136
    return as_bits(ZEROS == ZeroPoints::Float ? __hfma2(centred, scale, second) : __hmul2_rn(centred, scale));
  }

  __device__ static void dequantize(const uint32_t* codes, const uint32_t* scales, int slice, Fragment& a) {
#pragma unroll
    for (int reg = 0; reg < 4; ++reg)
      a[reg] = scaled(codes[slice] >> 4 * reg, scales + 16 * slice / GROUP * FIELDS, reg);
  }
};

}  // namespace mirgemm
