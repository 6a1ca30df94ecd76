// The one new token of a sequence, in the shared memory of a block that takes some heads of one KV head.
#pragma once

#include "rope.cuh"

namespace mirgemm {

// `Query` is the type that the block multiplies in.
template <class C, class Query>
struct NewToken {
  static constexpr int VECTORS = 2 + C::HEADS, ROUNDS = (VECTORS + C::WARPS - 1) / C::WARPS;
  static constexpr int PIECES = C::DIM * sizeof(Stored<C>) / 16;  // of 16 bytes, in a key or a value

  alignas(16) Stored<C> stored[2][C::DIM];  // its key and its value
  alignas(16) Query queries[C::HEADS][C::DIM];

  // `inverse_scales` are those of the key and of the value.
  __device__ void prepare(const Params& p, const Rope<C>& rope, int row, int first_head, float2 inverse_scales) {
    typename Rope<C>::Vector vectors[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int index = min(round * C::WARPS + warp(), VECTORS - 1), kind = min(index, QUERY);
      vectors[round] = rope.load(p, row, kind, kind == QUERY ? first_head + index - QUERY : first_head / C::GROUP);
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int index = round * C::WARPS + warp(), kind = min(index, QUERY);
      if (index >= VECTORS) break;
      rope.apply(p, kind, vectors[round], kind == KEY ? inverse_scales.x : inverse_scales.y, [&](int feature, float x) {
        if (kind == QUERY)
          queries[index - QUERY][feature] = as_query(x);
        else
          stored[kind][feature] = Stored<C>(x);
      });
    }
  }

  __device__ const uint4& piece(int kind, int index) const {
    return reinterpret_cast<const uint4*>(stored[kind])[index];
  }

  __device__ void store(const Params& p, int slot, int kv_head) const {
    if (const int kind = threadIdx.x / PIECES, index = threadIdx.x % PIECES; kind < 2 && slot >= 0)
      reinterpret_cast<uint4*>(slot_at<C>(p, slot, kv_head, kind))[index] = piece(kind, index);
  }

 private:
  // A query is a BF16, as in a prefill. FP16 holds that exactly from 2^-17 to 2^16, and saturates.
  __device__ static Query as_query(float x) {
    if constexpr (std::is_same_v<Query, bf16>) return x;
    const float rounded = bf16(x);
    return fabsf(rounded) > 65504 ? copysignf(65504, rounded) : rounded;
  }
};

}  // namespace mirgemm
