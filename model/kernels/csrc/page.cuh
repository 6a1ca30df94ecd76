// One warp's attention over pages, which go from memory straight into the registers of `mma.sync`'s A operand. The
// heads are its narrow side: lane 4g + t sums heads 2t and 2t + 1. Any order of the features will do, so each lane
// takes 8 neighbours in one load:
//
//     keys:    slots g and g + 8,                 features 32c + 8t to + 7
//     values:  slots 2t, 2t + 1, 2t + 8, 2t + 9,  features 64c + 8g to + 7
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "decode_params.cuh"

namespace mirgemm {

// The slots of a page from `begin` to `end`. Any other may hold NaN.
struct Slots {
  int begin, end;

  __device__ bool has(int slot) const { return slot >= begin && slot < end; }
};

__device__ inline void mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                           uint32_t b1) {
  cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], a0, a1, a2, a3, b0, b1, d[0], d[1], d[2], d[3]);
}

// A lane's share of a page's keys or values.
template <class C, bool VALUES>
struct Half {
  static constexpr int ROWS = VALUES ? 4 : 2, CHUNKS = C::DIM / (16 * ROWS);

  uint4 chunks[ROWS][CHUNKS];

  __device__ static int slot(int row) { return VALUES ? lane() % 4 * 2 + row % 2 + row / 2 * 8 : lane() / 4 + 8 * row; }
  __device__ static int feature(int chunk) { return 16 * ROWS * chunk + 8 * (VALUES ? lane() / 4 : lane() % 4); }

  __device__ void load(const bf16* page, Slots stored) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c) {
        const auto* from = reinterpret_cast<const uint4*>(page + (VALUES * PAGE + slot(row)) * C::DIM + feature(c));
        chunks[row][c] = stored.has(slot(row)) ? __ldcs(from) : uint4{};
      }
  }

  __device__ void insert(int into_slot, const bf16* vector) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c)
        if (slot(row) == into_slot) chunks[row][c] = *reinterpret_cast<const uint4*>(vector + feature(c));
  }
};

__device__ inline uint32_t word(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

template <class C>
struct Softmax {
  using Keys = Half<C, false>;
  using Values = Half<C, true>;

  float peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};
  float sums[Values::CHUNKS][4][4] = {};  // [c][i]: features 64c + 8g + 2i and the next
  uint32_t terms[2];                      // of the current page, as a B operand

  __device__ void score(const Keys& keys, const Shared<C>& shared, Slots visible, float scale) {
    float scores[4] = {};
#pragma unroll
    for (int c = 0; c < Keys::CHUNKS; ++c) {
      const uint4 q = *reinterpret_cast<const uint4*>(&shared.vectors[lane() / 4 % C::HEADS][Keys::feature(c)]);
      const uint4 &low = keys.chunks[0][c], &high = keys.chunks[1][c];
      mma(scores, low.x, high.x, low.y, high.y, q.x, q.y);
      mma(scores, low.z, high.z, low.w, high.w, q.z, q.w);
    }
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float &low = scores[head], &high = scores[2 + head];
      low = visible.has(Keys::slot(0)) ? low * scale : -INFINITY;
      high = visible.has(Keys::slot(1)) ? high * scale : -INFINITY;
      float new_peak = fmaxf(peak[head], fmaxf(low, high));
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        new_peak = fmaxf(new_peak, __shfl_xor_sync(~0u, new_peak, distance));
      const float decay = exp2f(peak[head] - new_peak);
      low = exp2f(low - new_peak), high = exp2f(high - new_peak);
      peak[head] = new_peak, total[head] = total[head] * decay + low + high;
#pragma unroll
      for (int i = 0; i < 4 * Values::CHUNKS; ++i)
        sums[i / 4][i % 4][head] *= decay, sums[i / 4][i % 4][2 + head] *= decay;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(scores[2 * row], scores[2 * row + 1]);
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(terms[row])
                   : "r"(__bfloat16_as_ushort(pair.x) | uint32_t(__bfloat16_as_ushort(pair.y)) << 16));
    }
  }

  // A register must hold one feature of two slots, so two slots' words trade halves.
  __device__ void add(const Values& values) {
    constexpr uint32_t LOWS = 0x5410, HIGHS = 0x7632;
#pragma unroll
    for (int c = 0; c < Values::CHUNKS; ++c)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto halves = [&](int row, uint32_t which) {
          return __byte_perm(word(values.chunks[row][c], i), word(values.chunks[row + 1][c], i), which);
        };
        mma(sums[c][i], halves(0, LOWS), halves(0, HIGHS), halves(2, LOWS), halves(2, HIGHS), terms[0], terms[1]);
      }
  }

  __device__ void share(Shared<C>& shared) {
    const int mine = warp();
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) total[j] += __shfl_xor_sync(~0u, total[j], distance);
      if (const int head = lane() % 4 * 2 + j; head < C::HEADS) {
        if (lane() < 4) shared.weights[mine][head] = {peak[j], total[j]};
#pragma unroll
        for (int i = 0; i < 4 * Values::CHUNKS; ++i)
          shared.values[mine][head][Values::feature(i / 4) / 2 + i % 4] = {sums[i / 4][i % 4][j],
                                                                           sums[i / 4][i % 4][2 + j]};
      }
    }
  }
};

}  // namespace mirgemm
