// Joins partial softmaxes, always in the same order: a block's warps, a cluster's blocks, and a sequence's clusters.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cluster.cuh"
#include "page.cuh"

namespace mirgemm {

// `part(i)` is the i-th of `count` partial results. The first pass finds their peak, so that the second has no chain.
template <int MOST, class Part>
__device__ Partial merge(int count, Part part) {
  Partial all{{}, NO_PEAK, 0};
#pragma unroll
  for (int i = 0; i < MOST; ++i)
    if (i < count) all.peak = fmaxf(all.peak, part(i).peak);
#pragma unroll
  for (int i = 0; i < MOST; ++i)
    if (i < count) {
      const Partial one = part(i);
      const float weight = exp2f(one.peak - all.peak);
      all.values.x += weight * one.values.x, all.values.y += weight * one.values.y, all.total += weight * one.total;
    }
  return all;
}

// Each block of a cluster takes an equal share of the features. Of several clusters, the last to arrive finishes.
template <class C>
__device__ void finish(const Params& p, Shared<C>& shared, int parts, float value_scale) {
  constexpr int PAIRS = C::HEADS * C::DIM / 2, THREADS = 32 * C::WARPS;
  const int rank = __clusterRelativeBlockRank(), share = (PAIRS + p.split - 1) / p.split;
  const int first = rank * share, end = min(first + share, PAIRS);
  const int64_t heads = int64_t(blockIdx.z) * gridDim.y + blockIdx.y;
  const auto write = [&](int pair, const Partial& all) {  // the sink joins the denominator here, and so only once
    const float sink = p.sinks[blockIdx.y * C::HEADS + pair / (C::DIM / 2)];
    const float factor = all.total > 0 ? __fdividef(value_scale, all.total + exp2f(sink - all.peak)) : 0;
    reinterpret_cast<__nv_bfloat162*>(p.out)[heads * PAIRS + pair] =
        __floats2bfloat162_rn(all.values.x * factor, all.values.y * factor);
  };

  for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
    const int head = pair / (C::DIM / 2);
    const Partial block = merge<C::WARPS>(C::WARPS, [&](int i) {
      const float2 weights = shared.weights[i][head];
      return Partial{shared.queues[i].sums[head][pair % (C::DIM / 2)], weights.x, weights.y};
    });
    if (p.split == 1) {
      write(pair, block);
    } else {
      const uint32_t owners = cluster_address(&shared.from_blocks[rank * share + pair % share], pair / share);
      cluster_store(owners, {block.values.x, block.values.y, block.peak, block.total});
    }
  }
  if (p.split == 1) return;  // a sequence has several clusters only when they are as large as can be

  cute::cluster_sync();
  Partial* partials = p.partials + heads * parts * PAIRS;
  for (int pair = first + threadIdx.x; pair < end; pair += THREADS) {
    const Partial cluster =
        merge<C::MAX_SPLIT>(p.split, [&](int block) { return shared.from_blocks[block * share + pair - first]; });
    if (parts == 1)
      write(pair, cluster);
    else
      partials[__clusterIdx().x * PAIRS + pair] = cluster;
  }
  if (parts == 1) return;

  __threadfence();
  __syncthreads();
  // The counter wraps to zero with the last arrival.
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(p.arrivals + heads * p.split + rank, parts - 1) == parts - 1))
    return;
  __threadfence();
  for (int pair = first + threadIdx.x; pair < end; pair += THREADS)
    write(pair, merge<C::MAX_PARTS>(parts, [&](int part) {
            const float4 one = __ldcg(reinterpret_cast<const float4*>(partials + part * PAIRS + pair));
            return Partial{{one.x, one.y}, one.z, one.w};
          }));
}

}  // namespace mirgemm
