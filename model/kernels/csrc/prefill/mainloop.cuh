// A warpgroup's two GEMMs for each tile of keys. Its softmax runs under the GEMMs of the others. With C::OVERLAP, which
// takes more registers, it also runs under its own GEMM with the previous tile's values, and the warpgroups take turns.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>  // not mma_sm90.hpp, whose sparse atoms take seconds to compile
#include <utility>

#include "softmax.cuh"

namespace mirgemm {

namespace gmma = cute::SM90::GMMA;

// CuTe's instructions with N columns, for queries in shared memory and for terms in registers.
template <int N>
struct Atoms;
#define MIRGEMM_ATOMS(N)                                                                  \
  template <>                                                                             \
  struct Atoms<N> {                                                                       \
    using Scores = gmma::MMA_64x##N##x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>;  \
    using Values = gmma::MMA_64x##N##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>; \
  };
MIRGEMM_ATOMS(64)
MIRGEMM_ATOMS(128)
MIRGEMM_ATOMS(256)

template <class Atom, size_t... I, class... Operands>
__device__ void wgmma(float* d, std::index_sequence<I...>, bool accumulate, Operands... operands) {
  Atom::fma(operands..., d[I]..., gmma::ScaleOut(accumulate));
}

// Keeps the compiler from moving ordinary uses of these registers in among the asynchronous ones.
template <class T, int N>
__device__ void pin(T (&registers)[N]) {
#pragma unroll
  for (T& each : registers) cute::warpgroup_fence_operand(each);
}

// The descriptor of a swizzled operand: its address, 1024 bytes from 64 features to the next, the bytes from 8 rows to
// the next, and the 128-byte swizzle. All count in 16 bytes.
__device__ inline uint64_t describe(uint32_t address, uint64_t pitch) {
  return address / 16 | 1024 / 16 << 16 | pitch / 16 << 32 | 1ull << 62;
}

template <class C>
class Mainloop {
  using S = Shared<C>;
  using Scores = typename Softmax<C>::Scores;
  using Terms = typename Softmax<C>::Terms;
  static constexpr int PITCH = 1024 * S::CHUNKS;

  const Params& p;
  const int warpgroup;
  Pipeline<C::QUERY_STAGES> queries{S::get().query_barriers};
  Pipeline<C::STAGES> keys{S::get().tile_barriers[KEY]}, values{S::get().tile_barriers[VALUE]};

 public:
  __device__ Mainloop(const Params& p, int warpgroup) : p(p), warpgroup(warpgroup) {
    if (C::OVERLAP && warpgroup == C::WARPGROUPS - 1) pass_turn();
  }

  // Adds the work's tiles from `tile` to `end` to a new softmax.
  __device__ void run(const Work& work, int tile, int end, Softmax<C>& softmax) {
    const int rows = work.tokens * C::GROUP;
    const bool keeps_queries = C::FIXED && __shfl_sync(~0u, work.later, 0);
    if (rows <= 64 * warpgroup) return skip(end - tile, keeps_queries);
    const bool in_turns = C::OVERLAP && rows > S::ROWS - 64;
    const float scale = p.scale * S::get().kv_scales[work.kv_head][KEY];
    // Every row sees all the keys of these tiles.
    const int first_whole = ceil_div(max(work.position + work.tokens - p.window, 0), C::KEYS);
    const int end_whole = unsigned(C::CAUSAL ? work.position + 1 : work.length) / C::KEYS;
    const auto take_scores = [&](Scores& scores) {
      pin(scores);
      keys.release();
      if (tile == end - 1 && !keeps_queries) queries.release();
      if (const int at = tile_at<C>(work, tile); at < first_whole || at >= end_whole) softmax.mask(p, work, at, scores);
      softmax.exponentiate(scores, scale);
      pin(scores);
    };

    Terms terms;
    queries.wait_until_full();
    {
      Scores scores;
      keys.wait_until_full();
      start_scores(scores);
      cute::warpgroup_wait<0>();
      take_scores(scores);
      softmax.round(scores, terms);
      if (C::OVERLAP && tile + 1 < end) keys.wait_until_full();
    }
#pragma unroll 1
    while (++tile < end) {
      Scores scores;
      if constexpr (C::OVERLAP) {
        if (in_turns) await_turn();
        start_scores(scores);
        start_values(terms, softmax);
        if (in_turns) pass_turn();
        cute::warpgroup_wait<1>();
        take_scores(scores);
        // Without this branch in between, ptxas moves the wait for the GEMM above the softmax.
        if (tile + 1 < end) keys.wait_until_full();
        finish_values(terms, softmax);
      } else {
        start_values(terms, softmax);
        keys.wait_until_full();
        finish_values(terms, softmax);
        start_scores(scores);
        cute::warpgroup_wait<0>();
        take_scores(scores);
      }
      softmax.round(scores, terms);
      softmax.rescale();
    }
    start_values(terms, softmax);
    finish_values(terms, softmax);
    softmax.sum_over_lanes();
  }

 private:
  __device__ void await_turn() const { cutlass::arch::NamedBarrier::sync(256, 1 + warpgroup); }
  __device__ void pass_turn() const { cutlass::arch::NamedBarrier::arrive(256, 1 + (warpgroup + 1) % C::WARPGROUPS); }

  __device__ static uint32_t address(const void* pointer) { return __cvta_generic_to_shared(pointer) % (1 << 18); }

  __device__ void start_scores(Scores& scores) const {
    const uint64_t q = describe(address(S::get().queries[queries.stage][0][64 * warpgroup]), 1024);
    const uint64_t k = describe(address(S::get().tiles[KEY][keys.stage]), PITCH);
    constexpr std::make_index_sequence<C::KEYS / 2> each;
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < C::DIM / 16; ++i) {
      const uint64_t b = k + (i / 4 * 1024 + i % 4 * 32) / 16;
      wgmma<typename Atoms<C::KEYS>::Scores>(scores, each, i > 0, q + (i / 4 * S::ROWS * 128 + i % 4 * 32) / 16, b);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ void start_values(Terms& terms, Softmax<C>& softmax) const {
    const uint64_t v = describe(address(S::get().tiles[VALUE][values.stage]), PITCH);
    values.wait_until_full();
    pin(terms), pin(softmax.values);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < C::KEYS / 16; ++i)
      wgmma<typename Atoms<C::DIM>::Values>(softmax.values, std::make_index_sequence<C::DIM / 2>(), true, terms[4 * i],
                                            terms[4 * i + 1], terms[4 * i + 2], terms[4 * i + 3],
                                            v + i * 2 * PITCH / 16);
    cute::warpgroup_commit_batch();
  }

  __device__ void finish_values(Terms& terms, Softmax<C>& softmax) {
    cute::warpgroup_wait<0>();
    pin(terms), pin(softmax.values);
    values.release();
  }

  // For a warpgroup that has no row.
  __device__ void skip(int tiles, bool keeps_queries) {
    if (!keeps_queries) queries.wait_until_full(), queries.release();
#pragma unroll 1
    for (; tiles > 0; --tiles) keys.wait_until_full(), keys.release(), values.wait_until_full(), values.release();
  }
};

}  // namespace mirgemm
