// A decode step's norms, RoPE, store and attention in one launch. A cluster takes up to 8 heads of one sequence, which
// share a KV head, and its warps take the pages in turn. The first pages load while the previous kernel still runs.
#pragma once

#include "merge.cuh"
#include "pdl.cuh"
#include "page.cuh"

namespace mirgemm {

constexpr int SHORT = 4;  // pages for each warp, up to which one cluster is quicker than several

template <class C>
__device__ void attend_decode(const Params& p) {
  extern __shared__ __align__(128) char bytes[];
  auto& shared = *reinterpret_cast<Shared<C>*>(bytes);
  static_assert(sizeof(shared) <= C::SHARED_BYTES);
  const int first_head = blockIdx.y * C::HEADS, kv_head = first_head / C::GROUP;
  const int64_t row = blockIdx.z;
  const int length = p.lengths[row], slot = p.slots[row], position = length - 1, begin = max(length - p.window, 0);
  const int parts = length - begin > SHORT * PAGE * C::WARPS * p.split ? __clusterGridDimInClusters().x : 1;
  if (__clusterIdx().x >= parts) return;
  if (p.split > 1) cute::cluster_arrive_relaxed();  // a block may be written to only once it has started

  const int blocks = parts * p.split, stride = blocks * C::WARPS;
  const auto id_of = [&](int index) { return index * PAGE < length ? p.table[row * p.table_stride + index] : -1; };
  const auto slots_before = [&](int end, int index) { return Slots{begin - index * PAGE, end - index * PAGE}; };

  int index = begin / PAGE + warp() * blocks + blockIdx.x;
  PageQueue<C>& queue = shared.queues[warp()];
  int ids[queue.DEPTH];
#pragma unroll
  for (int n = 0; n < queue.DEPTH; ++n) ids[n] = id_of(index + n * stride);
  int next_id = id_of(index + queue.DEPTH * stride);
  queue.initialize();
#pragma unroll
  for (int n = 0; n < queue.DEPTH; ++n) queue.fetch(p, n, ids[n], kv_head);

  typename Softmax<C>::Keys keys;
  typename Softmax<C>::Values values;
  const auto take = [&](int n) {  // moves the page at `index` to registers, and gives its place to a later one
    if (index * PAGE >= length) return;
    const Stored<C>* page = queue.await(n);
    keys.load(page, slots_before(position, index)), values.load(page, slots_before(position, index));
    queue.fetch(p, n + queue.DEPTH, next_id, kv_head);
    next_id = id_of(index + (queue.DEPTH + 1) * stride);
  };
  const Rope<C> rope(p, position);
  const float key_scale = scale_of<C>(p, kv_head, KEY), value_scale = scale_of<C>(p, kv_head, VALUE);
  const float2 inverse_scales = {__frcp_rn(key_scale), __frcp_rn(value_scale)};
  take(0);
  if (p.split > 1) cute::cluster_wait();

  pdl_wait();
  pdl_launch_dependents();
  shared.token.prepare(p, rope, row, first_head, inverse_scales);
  __syncthreads();
  if (blockIdx.x == 0 && first_head % C::GROUP == 0) shared.token.store(p, slot, kv_head);

  Softmax<C> softmax;
#pragma unroll 1
  for (int n = 1; index * PAGE < length; ++n) {
    if (index == position / PAGE) {
      keys.insert(position % PAGE, shared.token.stored[KEY]);
      values.insert(position % PAGE, shared.token.stored[VALUE]);
    }
    softmax.score(keys, shared, slots_before(length, index), p.scale * key_scale);
    softmax.add(values);
    index += stride;
    take(n);
  }
  softmax.share(shared);
  __syncthreads();
  finish(p, shared, parts, value_scale);
}

}  // namespace mirgemm
