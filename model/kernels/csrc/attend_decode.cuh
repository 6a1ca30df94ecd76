// A decode step's norms, RoPE, store and attention in one launch. A cluster takes up to 8 heads of one sequence, which
// share a KV head, and its warps take the pages in turn. The first pages load while the kernel ahead still runs.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "new_token.cuh"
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

// Merges the warps' results, and then the blocks', of which each takes an equal share of the features.
template <class C>
__device__ void finish(Shared<C>& shared, const float* sinks, bf16* out) {
  constexpr int PAIRS = C::HEADS * C::DIM / 2, THREADS = 32 * C::WARPS;
  const int split = gridDim.x, share = (PAIRS + split - 1) / split;
  const auto write = [&](int pair, const Partial& all) {  // the sink joins the denominator here, and so only once
    const float factor = all.total > 0 ? __fdividef(1, all.total + exp2f(sinks[pair / (C::DIM / 2)] - all.peak)) : 0;
    reinterpret_cast<__nv_bfloat162*>(out)[pair] = __floats2bfloat162_rn(all.values.x * factor, all.values.y * factor);
  };
  for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
    const int head = pair / (C::DIM / 2);
    const Partial block = merge<C::WARPS>(C::WARPS, [&](int i) {
      return Partial{shared.values[i][head][pair % (C::DIM / 2)], shared.weights[i][head].x, shared.weights[i][head].y};
    });
    if (split == 1) {
      write(pair, block);
    } else {
      void* owners = __cluster_map_shared_rank(shared.from_blocks, pair / share);
      static_cast<Partial*>(owners)[blockIdx.x * share + pair % share] = block;
    }
  }
  if (split == 1) return;
  cute::cluster_sync();
  for (int i = threadIdx.x; i < share && blockIdx.x * share + i < PAIRS; i += THREADS)
    write(blockIdx.x * share + i, merge<C::MAX_SPLIT>(split, [&](int b) { return shared.from_blocks[b * share + i]; }));
}

template <class C>
__device__ void attend_decode(const Params& p) {
  extern __shared__ __align__(16) char bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(bytes);
  static_assert(sizeof(shared) <= C::SHARED_BYTES);
  constexpr int PAGE_ELEMENTS = 2 * PAGE * C::DIM;
  if (p.trigger == 0) asm volatile("griddepcontrol.launch_dependents;");
  if (gridDim.x > 1)  // a block may be written to only once it has started
    cute::cluster_arrive_relaxed();

  const int first_head = blockIdx.y * C::HEADS, kv_head = first_head / C::GROUP, stride = gridDim.x * C::WARPS;
  const int64_t row = blockIdx.z;
  const int length = p.lengths[row], slot = p.slots[row], position = length - 1, begin = max(length - p.window, 0);
  const auto page_at = [&](int64_t id) { return p.pages + (id * C::KV_HEADS + kv_head) * PAGE_ELEMENTS; };
  const auto id_of = [&](int index) { return index * PAGE < length ? p.table[row * p.table_stride + index] : -1; };
  const auto slots_before = [&](int end, int index) { return Slots{begin - index * PAGE, end - index * PAGE}; };

  int index = begin / PAGE + warp() * gridDim.x + blockIdx.x;
  int id = id_of(index), next_id = id_of(index + stride), later_id = id_of(index + 2 * stride);
  typename Softmax<C>::Keys keys;
  typename Softmax<C>::Values values;
  const auto prefetch = [&](int id) {  // L1 is too small for enough loads in flight to cover the way to memory
    if (id >= 0 && lane() == 0)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(page_at(id)), "n"(2 * PAGE_ELEMENTS));
  };
  keys.load(page_at(id), slots_before(position, index));
  values.load(page_at(id), slots_before(position, index));
  prefetch(next_id);
  const NewToken<C> token(p, position);
  if (gridDim.x > 1) cute::cluster_wait();

  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (p.trigger == 1) asm volatile("griddepcontrol.launch_dependents;");
  const bf16 *k = p.k + row * p.k_stride + kv_head * C::DIM, *v = p.v + row * p.v_stride + kv_head * C::DIM;
  token.prepare(p, p.q + row * p.q_stride + first_head * C::DIM, k, v, shared);
  __syncthreads();
  if (const int i = 8 * threadIdx.x; i < 2 * C::DIM && slot >= 0 && blockIdx.x == 0 && first_head % C::GROUP == 0) {
    bf16* to = page_at(slot / PAGE) + (i / C::DIM * PAGE + slot % PAGE) * C::DIM + i % C::DIM;
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(&shared.vectors[token.KEY][0] + i);
  }

  Softmax<C> softmax;
#pragma unroll 1
  for (; index * PAGE < length; index += stride) {
    const bool last = index == position / PAGE;
    id = next_id, next_id = later_id, later_id = id_of(index + 3 * stride);
    if (last) keys.insert(position % PAGE, shared.vectors[token.KEY]);
    softmax.score(keys, shared, slots_before(length, index), p.scale);
    keys.load(page_at(id), slots_before(position, index + stride));
    if (last) values.insert(position % PAGE, shared.vectors[token.VALUE]);
    softmax.add(values);
    values.load(page_at(id), slots_before(position, index + stride));
    prefetch(next_id);
  }
  asm volatile("griddepcontrol.launch_dependents;");
  softmax.share(shared);
  __syncthreads();
  finish(shared, p.sinks + first_head, p.out + (row * C::KV_HEADS * C::GROUP + first_head) * C::DIM);
}

}  // namespace mirgemm
