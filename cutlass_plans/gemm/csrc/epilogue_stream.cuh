// The epilogue of a persistent block. Each warpgroup transposes its sums, 64 rows by 64 tokens at a time, into buffers
// of its own, and TMA writes or adds them to a BF16 output while the next tile is multiplied.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "epilogue.cuh"

namespace mirgemm {

template <class T>
struct StreamEpilogue {
  static constexpr int CHUNKS = (T::TOKENS + STAGED_TOKENS - 1) / STAGED_TOKENS;
  static_assert(T::K_GROUPS == 1 && T::TOKENS % 16 == 0);

  const Params& p;
  const Work& work;
  Affine affines[T::WARP_TILES][2];
  TokenScales<T, 128> token_scales;

  // The epilogue is made before the mainloop, so that these loads are hidden behind it.
  __device__ StreamEpilogue(const Params& p, const Work& work, const Role<T>& role) : p(p), work(work) {
#pragma unroll
    for (int m = 0; m < T::WARP_TILES; ++m)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        affines[m][half] = Affine::of(p, work, 16 * role.row_tile(m) + 8 * half + T::lane() / 4);
  }

  __device__ void store(const Role<T>& role, const typename T::Accumulators& sums) const {
    const int group = role.row_warp / 4;
    token_scales.share();
#pragma unroll
    for (int piece = 0; piece < T::WARP_TILES * CHUNKS; ++piece) {
      const int m = piece / CHUNKS, chunk = piece % CHUNKS;
      char* buffer =
          shared_memory() + T::PIPELINE_BYTES + (group * T::BUFFERS + piece % T::BUFFERS) * STAGED_TOKENS * 128;
      if (piece == 0 || piece >= T::BUFFERS) {
        if (is_leader()) piece == 0 ? cute::tma_store_wait<0>() : cute::tma_store_wait<T::BUFFERS - 1>();
        synchronize<128>(1 + group);
      }
      const float* part = sums[m] + chunk * STAGED_TOKENS / 2;
      const int tokens = min(T::TOKENS - chunk * STAGED_TOKENS, STAGED_TOKENS);
      if (p.gated)
        stage_gated(buffer, role.row_warp % 4, part, chunk, tokens, affines[m]);
      else
        stage_plain(buffer, role.row_warp % 4, part, chunk, tokens, affines[m]);
      cute::tma_store_fence();
      synchronize<128>(1 + group);
      if (is_leader()) send(buffer, work.first_row + role.row_tile(m) / 4 * 64, chunk * STAGED_TOKENS);
    }
  }

  // A block must not exit while TMA still reads its buffers.
  __device__ static void drain() {
    if (is_leader()) cute::tma_store_wait<0>();
  }

 private:
  __device__ static bool is_leader() { return threadIdx.x % 128 == 0; }

  __device__ static void store_transposed(char* row, const uint32_t (&r)[4]) {
    cute::SM90_U16x8_STSM_T::copy(r[0], r[1], r[2], r[3], *reinterpret_cast<cute::uint128_t*>(row));
  }

  // Of this lane's two tokens among the 8 from `first` on.
  __device__ float2 factors(int chunk, int first) const {
    return token_scales.of_pair(chunk * STAGED_TOKENS + first + T::lane() % 4 * 2);
  }

  // A token's row is 128 bytes, and its 16-byte chunk c lies at c ^ (token % 8).
  __device__ void stage_plain(char* buffer, int warp, const float* sums, int chunk, int tokens,
                              const Affine (&affine)[2]) const {
    const int lane = T::lane(), token = lane / 16 * 8 + lane % 8, column = 2 * warp + lane / 8 % 2;
#pragma unroll
    for (int first = 0; first < tokens; first += 16, sums += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 factor = factors(chunk, first + i / 2 * 8);
        pairs[i] = round_pair(affine[i % 2](sums[2 * i], factor.x), affine[i % 2](sums[2 * i + 1], factor.y));
      }
      store_transposed(buffer + (first + token) * 128 + (column ^ lane % 8) * 16, pairs);
    }
  }

  // A token's row is 64 bytes, and its chunk c lies at c ^ (token / 2 % 4).
  __device__ void stage_gated(char* buffer, int warp, const float* sums, int chunk, int tokens,
                              const Affine (&affine)[2]) const {
    const int token = T::lane();
    const auto gated = [&](const float* sum, float factor) {
      return apply_gate(p.gate, affine[0](sum[0], factor), affine[1](sum[2], factor));
    };
#pragma unroll
    for (int first = 0; first < tokens; first += 32, sums += 16) {
      uint32_t pairs[4] = {};  // tokens past the tile's end stay zero, and are not sent
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first + 8 * i < tokens) {
          const float2 factor = factors(chunk, first + 8 * i);
          pairs[i] = round_pair(gated(sums + 4 * i, factor.x), gated(sums + 4 * i + 1, factor.y));
        }
      store_transposed(buffer + (first + token) * 64 + (warp ^ token / 2 % 4) * 16, pairs);
    }
  }

  // TMA clips a box only at the tensor's edge, but an expert's tokens can end anywhere. So the output's map has two
  // axes of tokens, whose indices are added. The first is exactly one box long, and starting at `late` on it clips the
  // box to `count` tokens. The second places the end of those tokens in the output.
  __device__ void send(const char* buffer, int row, int token) const {
    if (const int count = min(work.tokens - token, STAGED_TOKENS); count > 0 && row < p.rows) {
      const int column = p.gated ? row / 2 : row, late = STAGED_TOKENS - count, end = work.first_token + token + count;
      if (p.accumulate)
        cute::SM90_TMA_REDUCE_ADD_3D::copy(&p.staged_out, buffer, column, late, end);
      else
        cute::SM90_TMA_STORE_3D::copy(&p.staged_out, buffer, column, late, end);
    }
    cute::tma_store_arrive();
  }
};

}  // namespace mirgemm
