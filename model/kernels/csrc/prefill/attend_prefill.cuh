// Attention over pages for any number of rows of each sequence, on Hopper, after FlashAttention-3 (Shah et al., 2024).
// Blocks are persistent. The last warpgroup finds the work and loads it, and each of the others takes 64 of its rows.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "epilogue.cuh"
#include "mainloop.cuh"
#include "pdl.cuh"
#include "producer.cuh"
#include "schedule.cuh"

namespace mirgemm {

// Warp 0 is also the scheduler, and warp 1 also loads the queries. The others only help with FP8.
template <class C>
__device__ void produce(const Params& p, int role) {
  using S = Shared<C>;
  S& shared = S::get();
  Pipeline<S::WORKS> works{shared.work_barriers};
  Pipeline<C::QUERY_STAGES> queries{shared.query_barriers};
  auto loader = [&] {
    if constexpr (C::FP8)
      return Fp8Loader<C>{p, role % 2, role / 2 * Fp8Loader<C>::OWN};
    else
      return Bf16Loader<C>{p, role % 2};
  }();
  Schedule<C> schedule(p);
#pragma unroll 1
  for (bool first = true;; first = false) {
    Work& work = shared.works[works.stage];
    if (role == 0) {
      works.wait_until_empty();
      if (first || !schedule.describe_later_split(shared.works[works.stage ^ 1], work))
        schedule.describe(first ? blockIdx.x : schedule.next_item(), work);
      works.full().arrive();
    }
    works.wait_until_full();
    const int first_tile = work.first_tile, end_tile = work.end_tile;
    const bool loads = work.tokens > 0 && first_tile < end_tile;
    if (loads && !C::FP8) loader.start(work);
    if (first) pdl_wait();
    if (work.tokens == 0) return;
    if (loads) {
      if (C::FP8) loader.start(work);
      if (role == 1 && !(C::FIXED && work.earlier)) load_queries<C>(p, work, queries);
#pragma unroll 1
      for (int tile = first_tile; tile < end_tile; ++tile) loader.load(work, tile);
    }
    works.release_by_thread();
  }
}

template <class C>
__device__ void consume(const Params& p, int warpgroup) {
  using S = Shared<C>;
  Pipeline<S::WORKS> works{S::get().work_barriers};
  Mainloop<C> mainloop(p, warpgroup);
  if (threadIdx.x < C::KV_HEADS * C::GROUP) S::get().sinks[threadIdx.x] = p.sinks[threadIdx.x];
  if (threadIdx.x < 2 * C::KV_HEADS) S::get().kv_scales[threadIdx.x / 2][threadIdx.x % 2] = p.kv_scales[threadIdx.x];
  S::sync_consumers();
  pdl_wait();
  pdl_launch_dependents();
#pragma unroll 1
  for (;;) {
    works.wait_until_full();
    const Work& work = S::get().works[works.stage];
    if (work.tokens == 0) return;
    Softmax<C> softmax;
    const int first_tile = __shfl_sync(~0u, work.first_tile, 0), end_tile = __shfl_sync(~0u, work.end_tile, 0);
    if (first_tile < end_tile) mainloop.run(work, first_tile, end_tile, softmax);
    const Work own = work;
    works.release_by_thread();
    const Epilogue<C> epilogue{p, own};
    // With these branches in the other order, ptxas takes the loop for divergent and leaves the uniform registers idle.
    if (own.splits == 1) {
      if (!C::FIXED || epilogue.carry(softmax)) epilogue.store(softmax);
    } else {
      epilogue.store_split(softmax);
    }
  }
}

template <class C>
__device__ void attend_prefill(const Params& p) {
  using S = Shared<C>;
  constexpr int WARPS = S::CONSUMERS / 32;
  S& shared = S::get();
  if (threadIdx.x == 0) {
    shared.work_barriers.initialize(32, S::CONSUMERS + 64 * S::LOADERS);
    shared.query_barriers.initialize(1, WARPS);
    for (auto& barriers : shared.tile_barriers) barriers.initialize(S::LOADERS, WARPS);
  }
  if (C::FP8 && threadIdx.x < 2 * S::PAGES) shared.fp8_barriers[threadIdx.x % 2][threadIdx.x / 2].init(1);
  if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.q_map));
    if (!C::FP8) cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.page_map));
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();

  if (const int role = warp() - WARPS; role >= 0) {
    cutlass::arch::warpgroup_reg_dealloc<C::WARPGROUPS == 2 ? 40 : 32>();
    if (role < 2 * S::LOADERS) produce<C>(p, role);
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::WARPGROUPS == 2 ? 232 : 160>();
    consume<C>(p, (role + WARPS) / 4);
  }
}

}  // namespace mirgemm
