// The norms, RoPE and store of any rows, with the bits that a decode step gives them. A block takes a row.
#pragma once

#include <algorithm>

#include "pdl.cuh"
#include "rope.cuh"

namespace mirgemm {

// The `HEADS` vectors of one kind, of which a warp takes several at once. `to(head)` is where one goes.
template <class C, int KIND, int HEADS, class To>
__device__ void rotate(const Params& p, const Rope<C>& rope, To to) {
  constexpr int BATCH = std::min(1024 / C::DIM, (HEADS + C::WARPS - 1) / C::WARPS);
#pragma unroll 1
  for (int first = warp() * BATCH; first < HEADS; first += C::WARPS * BATCH) {
    typename Rope<C>::Vector vectors[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) vectors[i] = rope.load(p, blockIdx.x, KIND, min(first + i, HEADS - 1));
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (const int head = first + i; head < HEADS) {
        const float inverse_scale = KIND == QUERY ? 1 : __frcp_rn(scale_of<C>(p, head, KIND));
        auto* vector = to(head);
        rope.apply(p, KIND, vectors[i], inverse_scale,
                   [&](int feature, float x) { vector[feature] = std::remove_pointer_t<decltype(vector)>(x); });
      }
  }
}

template <class C>
__device__ void rotate_rows(const Params& p) {
  constexpr int HEADS = C::KV_HEADS * C::GROUP;
  const int64_t row = blockIdx.x;
  const int slot = p.slots[row];
  const Rope<C> rope(p, p.positions[row]);
  pdl_wait();
  pdl_launch_dependents();
  rotate<C, QUERY, HEADS>(p, rope, [&](int head) { return p.out + (row * HEADS + head) * C::DIM; });
  if (slot < 0) return;
  rotate<C, KEY, C::KV_HEADS>(p, rope, [&](int head) { return slot_at<C>(p, slot, head, KEY); });
  rotate<C, VALUE, C::KV_HEADS>(p, rope, [&](int head) { return slot_at<C>(p, slot, head, VALUE); });
}

}  // namespace mirgemm
