// A block's attention over tiles of keys in shared memory, by `mma.sync`, with the bits of the prefill kernel's
// `wgmma`. Both add 16 products at a time, whose order does not matter, so it is enough to take the same 16 in the same
// turn. For the scores the warps share the keys, and for the values the features.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "prefill/arithmetic.cuh"
#include "new_token.cuh"

namespace mirgemm {

// The keys or the values of a tile, in pieces of 16 bytes.
template <class C>
struct Stage {
  static constexpr int PIECES = C::DIM * sizeof(Stored<C>) / 16;
  static constexpr int PAGES = C::KEYS / PAGE / C::WARPS;  // of a warp

  uint4 pieces[C::KEYS][PIECES + 1];  // the padding spreads the keys over the banks

  // The first key of one of this warp's pages.
  __device__ static int own_key(int page) { return (threadIdx.x / 32 * PAGES + page) * PAGE; }

  // Starts to load the keys from `begin` to `end`, and zeros for all others but `end`, which is the new token's place.
  __device__ void load(const Params& p, const int (&ids)[PAGES], int kv_head, int kind, int begin, int end) {
    constexpr int SLOTS = 32 / PIECES;  // that a warp copies at once
#pragma unroll
    for (int page = 0; page < PAGES; ++page) {
      const int first = own_key(page), key = first + lane() / PIECES;
      const auto* from = reinterpret_cast<const uint4*>(page_at<C>(p, ids[page], kv_head) + kind * PAGE * C::DIM);
      const auto copy = [&, from = from + lane(), to = &pieces[key][lane() % PIECES]](int slot, bool is_stored) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(from[slot * PIECES], to[slot * (PIECES + 1)], is_stored);
      };
      if (first >= begin && first + PAGE <= end) {
#pragma unroll
        for (int slot = 0; slot < PAGE; slot += SLOTS) copy(slot, true);
      } else {
#pragma unroll 1
        for (int slot = 0; slot < PAGE; slot += SLOTS)
          if (key + slot != end) copy(slot, key + slot >= begin && key + slot < end);
      }
    }
  }

  // Four matrices of 8 keys and a piece, of which each lane names one row.
  template <class Load>
  __device__ uint4 matrices(int key, int piece) {
    uint4 words;
    Load::copy(reinterpret_cast<const cute::uint128_t&>(pieces[key][piece]), words.x, words.y, words.z, words.w);
    return words;
  }
};

template <class C>
using Scores = float[8][C::KEYS + 8];  // by head. The padding spreads the heads over the banks.

__device__ inline void mma(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
  cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], a.x, a.y, a.z, a.w, b0, b1, d[0], d[1], d[2], d[3]);
}

// The queries as B operands: lane 4g + t has head g.
template <class C>
class Queries {
  uint2 words[C::DIM / 16];

 public:
  // Of 16 features, a lane gets 4t to 4t + 3 of an FP8 key, and 2t, 2t + 1, 2t + 8 and 2t + 9 of a BF16 one.
  __device__ explicit Queries(const NewToken<C, bf16>& token) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(token.queries[lane() / 4 % C::HEADS]);
    pairs += lane() % 4 * (C::FP8 ? 2 : 1);
#pragma unroll
    for (int i = 0; i < C::DIM / 16; ++i) words[i] = {pairs[8 * i], pairs[8 * i + (C::FP8 ? 1 : 4)]};
  }

  // Writes the scores of this warp's pages. Only the keys from `begin` to `end` are seen.
  __device__ void score(Stage<C>& keys, int begin, int end, Scores<C>& scores) const {
    float sums[Stage<C>::PAGES][4] = {};
#pragma unroll
    for (int i = 0; i < Stage<C>::PIECES / 2; ++i)
#pragma unroll
      for (int page = 0; page < Stage<C>::PAGES; ++page) {
        const uint4 k =
            keys.template matrices<cute::SM75_U32x4_LDSM_N>(keys.own_key(page) + lane() % 16, 2 * i + lane() / 16);
        if constexpr (C::FP8) {
          mma(sums[page], operand(k.x, k.y), words[2 * i].x, words[2 * i].y);
          mma(sums[page], operand(k.z, k.w), words[2 * i + 1].x, words[2 * i + 1].y);
        } else {
          mma(sums[page], k, words[i].x, words[i].y);
        }
      }
#pragma unroll
    for (int page = 0; page < Stage<C>::PAGES; ++page)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = keys.own_key(page) + lane() / 4 + i / 2 * 8;
        scores[lane() % 4 * 2 + i % 2][key] = key >= begin && key < end ? sums[page][i] : -INFINITY;
      }
  }

 private:
  // From four features of keys g and g + 8.
  __device__ static uint4 operand(uint32_t low, uint32_t high) {
    return {to_bf16<0, 1>(low), to_bf16<0, 1>(high), to_bf16<2, 3>(low), to_bf16<2, 3>(high)};
  }
};

// The online softmax of one KV split. Every warp does all of it, and lane 4g + t has for head g the keys that it has
// for row g in `prefill/softmax.cuh`. Of the weighted values it has heads 2t and 2t + 1.
template <class C>
struct SplitSoftmax {
  static constexpr int SLICES = C::DIM / 16 / C::WARPS;  // of 16 features, for a warp

  float peak = NO_PEAK, total = 0;
  float sums[SLICES][4] = {};

  __device__ static int feature(int slice, int which) {
    return 16 * (threadIdx.x / 32 * SLICES + slice) + (C::FP8 ? lane() / 4 * 2 + which : lane() / 4 + 8 * which);
  }

  __device__ void add(const Scores<C>& scores, float scale, Stage<C>& values) {
    float2 own[C::KEYS / 8];
    float most[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < C::KEYS / 8; ++i) {
      own[i] = reinterpret_cast<const float2*>(scores[lane() / 4 % C::HEADS])[4 * i + lane() % 4];
      most[i % 2] = fmaxf(most[i % 2], fmaxf(own[i].x, own[i].y));
    }
    float largest = fmaxf(most[0], most[1]);
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
    const float new_peak = fmaxf(peak, __fmul_rn(largest, scale)), decay = fast_exp2(peak - new_peak);
    peak = new_peak, total = __fmul_rn(total, decay);
    const float decays[2] = {of_head(decay, 0), of_head(decay, 1)};
#pragma unroll
    for (int i = 0; i < 4 * SLICES; ++i) sums[i / 4][i % 4] *= decays[i % 2];

#pragma unroll
    for (int key = 0; key < C::KEYS; key += 2 * PAGE) {
      uint32_t terms[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 score = own[key / 8 + i];
        const float x = fast_exp2(fmaf(score.x, scale, -peak)), y = fast_exp2(fmaf(score.y, scale, -peak));
        total += x, total += y, terms[i] = pack(x, y);
      }
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
        add_two_pages(values, key, threadIdx.x / 32 * SLICES + slice, terms, sums[slice]);
    }
  }

  // Gives the results for [slice][head of the lane's two].
  __device__ void finish(Partial (&partials)[SLICES][2]) {
    total += __shfl_xor_sync(~0u, total, 1), total += __shfl_xor_sync(~0u, total, 2);
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float its_peak = of_head(peak, head), its_total = of_head(total, head);
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
        partials[slice][head] = {{sums[slice][head], sums[slice][2 + head]}, its_peak, its_total};
    }
  }

 private:
  __device__ static float of_head(float x, int head) { return __shfl_sync(~0u, x, 4 * (lane() % 4 * 2 + head)); }

  __device__ static void add_two_pages(Stage<C>& values, int key, int slice, const uint32_t (&terms)[4],
                                       float (&sum)[4]) {
    using Transposed = cute::SM75_U16x8_LDSM_T;
    if constexpr (C::FP8) {
      // A word has features 2g and 2g + 1 of one key, and then of the next.
      const uint4 v = values.template matrices<Transposed>(key + lane(), slice);
      mma(sum, {to_bf16<0, 2>(v.x), to_bf16<1, 3>(v.x), to_bf16<0, 2>(v.y), to_bf16<1, 3>(v.y)}, terms[0], terms[1]);
      mma(sum, {to_bf16<0, 2>(v.z), to_bf16<1, 3>(v.z), to_bf16<0, 2>(v.w), to_bf16<1, 3>(v.w)}, terms[2], terms[3]);
    } else {
      key += lane() % 8 + lane() / 16 * 8;
      const int piece = 2 * slice + lane() / 8 % 2;
      mma(sum, values.template matrices<Transposed>(key, piece), terms[0], terms[1]);
      mma(sum, values.template matrices<Transposed>(key + PAGE, piece), terms[2], terms[3]);
    }
  }
};

}  // namespace mirgemm
