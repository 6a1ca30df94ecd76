// The warps that fill the pipelines of queries, keys and values.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "arithmetic.cuh"
#include "params.cuh"

namespace mirgemm {

constexpr auto L2_HINT = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

__device__ inline uint64_t* word_of(cutlass::arch::ClusterTransactionBarrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

// The rows after the work's last token get other tokens' queries, or none, and their results are dropped.
template <class C>
__device__ void load_queries(const Params& p, const Work& work, Pipeline<C::QUERY_STAGES>& pipeline) {
  using S = Shared<C>;
  pipeline.wait_until_empty();
  if (cute::elect_one_sync()) {
    pipeline.full().arrive_and_expect_tx(S::TOKENS * C::GROUP * C::DIM * sizeof(bf16));
#pragma unroll
    for (int chunk = 0; chunk < S::CHUNKS; ++chunk)
      cute::SM90_TMA_LOAD_3D::copy(&p.q_map, word_of(pipeline.full()), L2_HINT, S::get().queries[pipeline.stage][chunk],
                                   64 * chunk, work.kv_head * C::GROUP, work.first_token);
  }
  pipeline.advance();
}

// The number of a page's keys or values among all such halves in memory.
template <class C>
__device__ int locate(const Params& p, const Work& work, int page, int half) {
  return (__ldg(p.table + work.sequence * p.table_stride + page) * C::KV_HEADS + work.kv_head) * 2 + half;
}

// BF16 pages go straight into the stages by TMA. Lane i looks up a tile's page i.
template <class C>
struct Bf16Loader {
  using S = Shared<C>;
  static constexpr int BYTES = PAGE * C::DIM * sizeof(bf16), NONE = -1;  // TMA gives zeros for a page before the first

  const Params& p;
  const int half;
  Pipeline<C::STAGES> pipeline{S::get().tile_barriers[half]};
  int next;

  __device__ void start(const Work& work) { next = look_up(work, work.first_tile); }

  __device__ void load(const Work& work, int tile) {
    const int mine = next, key = tile_at<C>(work, tile) * C::KEYS + lane() * PAGE;
    next = look_up(work, tile + 1);
    // The scores of a bad key are masked, but a weight of 0 does not hide a value that is NaN.
    const bool is_partial = half == VALUE && mine != NONE && (key < work.first_stored || key + PAGE > work.length);
    const unsigned partial = __ballot_sync(~0u, is_partial);
    pipeline.wait_until_empty();
#pragma unroll
    for (int page = 0; page < S::PAGES; ++page) {
      const int from = __shfl_sync(~0u, mine, page);
      if (!(partial >> page & 1) && cute::elect_one_sync())
        cute::SM90_TMA_LOAD_4D::copy(&p.page_map, word_of(pipeline.full()), L2_HINT,
                                     S::get().tiles[half][pipeline.stage][2 * page], 0, 0, 0, 2 * from);
    }
    if (partial) {
#pragma unroll 1
      for (unsigned left = partial; left; left &= left - 1)
        copy_stored(work, tile, __ffs(left) - 1, __shfl_sync(~0u, mine, __ffs(left) - 1));
      asm volatile("cp.async.wait_all;" ::: "memory");
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
    }
    if (lane() == 0) pipeline.full().arrive_and_expect_tx((S::PAGES - __popc(partial)) * BYTES);
    pipeline.advance();
  }

 private:
  __device__ int look_up(const Work& work, int tile) const {
    const int page = tile_at<C>(work, tile) * S::PAGES + lane();
    const bool seen = lane() < S::PAGES && (page + 1) * PAGE > work.begin && page * PAGE < work.end;
    return seen ? locate<C>(p, work, page, half) : NONE;
  }

  // Copies a page, with zeros for the slots that are not the sequence's.
  __device__ void copy_stored(const Work& work, int tile, int page, int64_t from) const {
#pragma unroll 1
    for (unsigned element = 8 * lane(); element < PAGE * C::DIM; element += 8 * 32) {
      const int slot = page * PAGE + element / C::DIM, key = tile_at<C>(work, tile) * C::KEYS + slot;
      const uint32_t to = __cvta_generic_to_shared(&S::get().piece(half, pipeline.stage, slot, element % C::DIM));
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                   "l"(p.pages + from * BYTES + element * sizeof(bf16)),
                   "r"(key >= work.first_stored && key < work.length ? 16 : 0)
                   : "memory");
    }
  }
};

// FP8 pages come to a buffer a tile ahead, from which two warps convert them into the stages, each its own pages.
template <class C>
struct Fp8Loader {
  using S = Shared<C>;
  static constexpr int BYTES = PAGE * C::DIM, OWN = S::PAGES / S::LOADERS;

  const Params& p;
  const int half, first_page;
  Pipeline<C::STAGES> pipeline{S::get().tile_barriers[half]};
  uint32_t phase = 0;
  int next;

  __device__ void start(const Work& work) {
    const int first = look_up(work, work.first_tile);
    next = look_up(work, work.first_tile + 1);
#pragma unroll 1
    for (int i = 0; i < OWN; ++i) fetch(i, first);
  }

  __device__ void load(const Work& work, int tile) {
    const int upcoming = next;
    const bool more = tile + 1 < work.end_tile;
    next = look_up(work, tile + 2);
    pipeline.wait_until_empty();
#pragma unroll 1
    for (int i = 0; i < OWN; ++i) {
      S::get().fp8_barriers[half][first_page + i].wait(phase);
      convert(first_page + i);
      __syncwarp();
      if (more) fetch(i, upcoming);
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (lane() == 0) pipeline.full().arrive();
    pipeline.advance(), phase ^= 1;
  }

 private:
  // In place of a page that no row sees, one that they do see is loaded again.
  __device__ int look_up(const Work& work, int tile) const {
    const int page = tile_at<C>(work, tile) * S::PAGES + first_page + lane() % OWN;
    return locate<C>(p, work, min(max(page, unsigned(work.begin) / PAGE), unsigned(work.end - 1) / PAGE), half);
  }

  __device__ void fetch(int i, int located) const {
    const int64_t from = __shfl_sync(~0u, located, i);
    if (cute::elect_one_sync()) {
      auto& barrier = S::get().fp8_barriers[half][first_page + i];
      barrier.arrive_and_expect_tx(BYTES);
      cute::SM90_BULK_COPY_G2S::copy(p.pages + from * BYTES, word_of(barrier), S::get().fp8_pages[half][first_page + i],
                                     BYTES);
    }
  }

  __device__ void convert(int page) const {
    constexpr int PIECES = BYTES / 8 / 32, BATCH = 4;  // of a lane
    constexpr int KEYS_A_TURN = 8 * 32 / C::DIM;
    const uint2* from = S::get().fp8_pages[half][page] + lane();
    const uint32_t to = __cvta_generic_to_shared(
        &S::get().piece(half, pipeline.stage, page * PAGE + 8u * lane() / C::DIM, 8u * lane() % C::DIM));
#pragma unroll
    for (int first = 0; first < PIECES; first += BATCH) {
      uint2 bytes[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) bytes[i] = from[32 * (first + i)];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        // The lane's next key is so many further. Within 8 keys that sets bits of the row, and flips the piece's.
        const int keys = (first + i) * KEYS_A_TURN;
        const uint32_t address = (to ^ keys % 8 * 16) + keys % 8 * 128 + keys / 8 * S::CHUNKS * 1024;
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(to_bf16<0, 1>(bytes[i].x)),
                     "r"(to_bf16<2, 3>(bytes[i].x)), "r"(to_bf16<0, 1>(bytes[i].y)), "r"(to_bf16<2, 3>(bytes[i].y))
                     : "memory");
      }
    }
  }
};

}  // namespace mirgemm
