// A decode step's norms, RoPE, store and attention in one launch. A cluster takes up to 8 heads of one sequence, which
// share a KV head, and its warps take the pages in turn. The first pages load while the previous kernel still runs.
#pragma once

#include "merge.cuh"
#include "new_token.cuh"
#include "pdl.cuh"
#include "page.cuh"

namespace mirgemm {

constexpr int SHORT = 4;  // pages for each warp, up to which one cluster is quicker than several

template <class C>
__device__ void attend_decode(const Params& p) {
  extern __shared__ __align__(16) char bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(bytes);
  static_assert(sizeof(shared) <= C::SHARED_BYTES);
  constexpr int PAGE_ELEMENTS = 2 * PAGE * C::DIM;
  const int first_head = blockIdx.y * C::HEADS, kv_head = first_head / C::GROUP;
  const int64_t row = blockIdx.z;
  const int length = p.lengths[row], slot = p.slots[row], position = length - 1, begin = max(length - p.window, 0);
  const int parts = length - begin > SHORT * PAGE * C::WARPS * p.split ? __clusterGridDimInClusters().x : 1;
  if (__clusterIdx().x >= parts) return;
  if (p.split > 1) cute::cluster_arrive_relaxed();  // a block may be written to only once it has started

  const int blocks = parts * p.split, stride = blocks * C::WARPS;
  const auto page_at = [&](int64_t id) { return p.pages + (id * C::KV_HEADS + kv_head) * PAGE_ELEMENTS; };
  const auto id_of = [&](int index) { return index * PAGE < length ? p.table[row * p.table_stride + index] : -1; };
  const auto slots_before = [&](int end, int index) { return Slots{begin - index * PAGE, end - index * PAGE}; };

  int index = begin / PAGE + warp() * blocks + blockIdx.x;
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
  if (p.split > 1) cute::cluster_wait();

  pdl_wait();
  pdl_launch_dependents();
  const bf16 *k = p.k + row * p.k_stride + kv_head * C::DIM, *v = p.v + row * p.v_stride + kv_head * C::DIM;
  token.prepare(p, p.q + row * p.q_stride + first_head * C::QUERY_STEP, k, v, shared);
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
  softmax.share(shared);
  __syncthreads();
  finish(p, shared, parts);
}

}  // namespace mirgemm
