// A warp's pages on their way from memory. Bulk copies reach more of its bandwidth than loads into registers do.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_desc.hpp>

#include "decode_params.cuh"

namespace mirgemm {

// The warp numbers its pages from 0, and page n lies in place n % DEPTH.
template <class C>
struct PageQueue {
  static constexpr int DEPTH = C::QUEUED_PAGES;

  union alignas(128) {
    Stored<C> pages[DEPTH][2 * PAGE * C::DIM];
    float2 sums[C::HEADS]
               [C::DIM / 2 + 1];  // the warp's, after its last page. The padding spreads heads over the banks.
  };
  cutlass::arch::ClusterTransactionBarrier full[DEPTH];

  __device__ void initialize() {
    if (lane() < DEPTH) full[lane()].init(1);
  }

  // An id of -1 is no page. The fence lets the warp's loads from this place, or the barrier's initialization, end
  // first.
  __device__ void fetch(const Params& p, unsigned n, int id, int kv_head) {
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (id < 0 || lane() > 0) return;
    full[n % DEPTH].arrive_and_expect_tx(sizeof(pages[0]));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :
        : "r"(cute::cast_smem_ptr_to_uint(pages[n % DEPTH])), "l"(page_at<C>(p, id, kv_head)), "n"(sizeof(pages[0])),
          "r"(cute::cast_smem_ptr_to_uint(&full[n % DEPTH])), "l"(uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST))
        : "memory");
  }

  __device__ const Stored<C>* await(unsigned n) const {
    full[n % DEPTH].wait(n / DEPTH % 2);
    return pages[n % DEPTH];
  }
};

}  // namespace mirgemm
