// One warp's attention over pages, which go from its queue straight into the registers of `mma.sync`'s A operand. The
// heads are its narrow side: lane 4g + t sums heads 2t and 2t + 1. Any order of the features will do, so each lane
// takes a chunk of n neighbours in one load:
//
//     keys:    slots g and g + 8,                 features (4c + t) n to + n - 1
//     values:  slots 2t, 2t + 1, 2t + 8, 2t + 9,  features (8c + g) n to + n - 1
//
// FP8 pages are multiplied as FP16, to which one instruction converts two values exactly.
#pragma once

#include <algorithm>
#include <cute/arch/mma_sm80.hpp>

#include "new_token.cuh"
#include "page_queue.cuh"

namespace mirgemm {

template <class C>
using Operand = std::conditional_t<C::FP8, __half, bf16>;

template <class C>
struct Shared {
  PageQueue<C> queues[C::WARPS];
  NewToken<C, Operand<C>> token;
  Partial from_blocks[C::HEADS * C::DIM / 2 + C::MAX_SPLIT];
  float2 weights[C::WARPS][C::HEADS];  // peak and total
};

// The slots of a page from `begin` to `end`. Any other may hold NaN.
struct Slots {
  int begin, end;

  __device__ bool has(int slot) const { return slot >= begin && slot < end; }
};

__device__ inline uint32_t word(const uint2& words, int i) { return i == 0 ? words.x : words.y; }
__device__ inline uint32_t word(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// A lane's share of a page's keys or values.
template <class C, int KIND>
struct Half {
  static constexpr int ROWS = KIND == VALUE ? 4 : 2, LANES = 2 * ROWS;  // that share a slot
  static constexpr int FEATURES = std::min<int>(16 / sizeof(Stored<C>), C::DIM / LANES);
  static constexpr int CHUNKS = C::DIM / (LANES * FEATURES);
  using Chunk = std::conditional_t<FEATURES * sizeof(Stored<C>) == 16, uint4, uint2>;

  Chunk chunks[ROWS][CHUNKS];

  __device__ static int slot(int row) {
    return KIND == VALUE ? lane() % 4 * 2 + row % 2 + row / 2 * 8 : lane() / 4 + 8 * row;
  }
  __device__ static int feature(int chunk) {
    return FEATURES * (LANES * chunk + (KIND == VALUE ? lane() / 4 : lane() % 4));
  }

  __device__ void load(const Stored<C>* page, Slots stored) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c) {
        const auto* from = reinterpret_cast<const Chunk*>(page + (KIND * PAGE + slot(row)) * C::DIM + feature(c));
        chunks[row][c] = stored.has(slot(row)) ? *from : Chunk{};
      }
  }

  __device__ void insert(int into_slot, const Stored<C>* vector) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c)
        if (slot(row) == into_slot) chunks[row][c] = *reinterpret_cast<const Chunk*>(vector + feature(c));
  }

  // Features 2i and 2i + 1 of a chunk, as an operand.
  __device__ uint32_t pair(int row, int c, int i) const {
    return C::FP8 ? to_fp16(word(chunks[row][c], i / 2), i % 2) : word(chunks[row][c], i);
  }

  // Feature i of a chunk in `row` and in the next one, as an operand. The two rows' words trade bytes or halves.
  __device__ uint32_t column(int row, int c, int i) const {
    constexpr int EACH = 4 / sizeof(Stored<C>);
    const uint32_t first = word(chunks[row][c], i / EACH), second = word(chunks[row + 1][c], i / EACH);
    if constexpr (C::FP8) return to_fp16(__byte_perm(first, second, i % 4 < 2 ? 0x5140 : 0x7362), i % 2);
    return __byte_perm(first, second, i % 2 ? 0x7632 : 0x5410);
  }

 private:
  __device__ static uint32_t to_fp16(uint32_t bytes, int half) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(halves[half]));
    return bytes;
  }
};

template <class C>
struct Softmax {
  using Keys = Half<C, KEY>;
  using Values = Half<C, VALUE>;
  using Atom = std::conditional_t<C::FP8, cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  static constexpr int PAIRS = Values::FEATURES / 2;  // of a chunk
  // FP16 is narrow, so the terms are to use all of it: the peak is so far below the largest score.
  static constexpr float HEADROOM = C::FP8 ? 14 : 0;

  float peak[2] = {NO_PEAK, NO_PEAK}, total[2] = {};
  float sums[Values::CHUNKS * PAIRS][4] = {};  // for each pair of the lane's features
  uint32_t terms[2];                           // of the current page, as a B operand

  __device__ void score(const Keys& keys, const Shared<C>& shared, Slots visible, float scale) {
    float scores[4] = {};
#pragma unroll
    for (int c = 0; c < Keys::CHUNKS; ++c)
#pragma unroll
      for (int i = 0; i < Keys::FEATURES / 2; i += 4) {
        const auto* from = &shared.token.queries[lane() / 4 % C::HEADS][Keys::feature(c) + 2 * i];
        const uint4 q = *reinterpret_cast<const uint4*>(from);
#pragma unroll
        for (int j = i; j < i + 4; j += 2)
          mma(scores, keys.pair(0, c, j), keys.pair(1, c, j), keys.pair(0, c, j + 1), keys.pair(1, c, j + 1),
              word(q, j - i), word(q, j - i + 1));
      }
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float &low = scores[head], &high = scores[2 + head];
      low = visible.has(Keys::slot(0)) ? low * scale : -INFINITY;
      high = visible.has(Keys::slot(1)) ? high * scale : -INFINITY;
      // Rounding up keeps the terms finite when the scores are so large that the headroom is below their precision.
      float new_peak = fmaxf(peak[head], C::FP8 ? __fadd_ru(fmaxf(low, high), -HEADROOM) : fmaxf(low, high));
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        new_peak = fmaxf(new_peak, __shfl_xor_sync(~0u, new_peak, distance));
      const float decay = exp2f(peak[head] - new_peak);
      low = exp2f(low - new_peak), high = exp2f(high - new_peak);
      peak[head] = new_peak, total[head] = total[head] * decay + low + high;
#pragma unroll
      for (auto& sum : sums) sum[head] *= decay, sum[2 + head] *= decay;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(terms[row])
                   : "r"(pack(scores[2 * row], scores[2 * row + 1])));
  }

  __device__ void add(const Values& values) {
#pragma unroll
    for (int c = 0; c < Values::CHUNKS; ++c)
#pragma unroll
      for (int i = 0; i < Values::FEATURES; i += 2)
        mma(sums[c * PAIRS + i / 2], values.column(0, c, i), values.column(0, c, i + 1), values.column(2, c, i),
            values.column(2, c, i + 1), terms[0], terms[1]);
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
        for (int i = 0; i < Values::CHUNKS * PAIRS; ++i)
          shared.queues[mine].sums[head][Values::feature(i / PAIRS) / 2 + i % PAIRS] = {sums[i][j], sums[i][2 + j]};
      }
    }
  }

 private:
  __device__ static void mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                             uint32_t b1) {
    Atom::fma(d[0], d[1], d[2], d[3], a0, a1, a2, a3, b0, b1, d[0], d[1], d[2], d[3]);
  }

  __device__ static uint32_t pack(float low, float high) {
    uint32_t word;
    if constexpr (C::FP8)
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
};

}  // namespace mirgemm
