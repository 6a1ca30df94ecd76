// One thread fills the ring by TMA, which gives zeros past the ends of K, of the rows and of the tokens.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "ring.cuh"
#include "schedule.cuh"

namespace mirgemm {

// Dependent launch. Before the wait a kernel may read its weight, and nothing else.
__device__ inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <class T>
struct Producer {
  using Hint = cute::TMA::CacheHintSm90;

  const Params& p;
  Ring<T> ring;

  // The first tile's weights start to arrive while the kernel ahead still runs.
  __device__ void load(const Work& work, bool first) {
    int ready = work.first_step;
    if (first) {
      for (Ring<T> early; early.phase == 0 && ready < work.end_step; early.advance(), ready += T::STEPS)
        load_weight(early, work, ready);
      const int prefetch_end = min(ready + p.prefetch_stages * T::STEPS, work.end_step);
      for (int step = ready; step < prefetch_end; step += T::STEPS)
        for_weight_boxes(ring, work, step, [](const TensorMap& map, char*, int c0, int c1, int c2) {
          cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, c0, c1, c2);
        });
      wait_for_previous_kernel();
    }
    for (int step = work.first_step; step < work.end_step; step += T::STEPS, ring.advance()) {
      if (step >= ready) {
        ring.wait_until_empty();
        load_weight(ring, work, step);
      }
      load_x(work, step);
    }
  }

 private:
  __device__ void load_weight(const Ring<T>& into, const Work& work, int step) const {
    // A weight that is read once should not push the activations and the prefetched weights out of L2.
    const auto hint = uint64_t(p.tokens <= T::TOKENS ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    into.expect();
    for_weight_boxes(into, work, step, [&](const TensorMap& map, char* to, int c0, int c1, int c2) {
      cute::SM90_TMA_LOAD_3D::copy(&map, into.full(), hint, to, c0, c1, c2);
    });
  }

  __device__ void load_x(const Work& work, int step) const {
    constexpr auto hint = uint64_t(Hint::EVICT_NORMAL);
    // Each block of a pair loads half of the tokens, for both.
    const int skipped = T::PAIR > 1 ? __clusterRelativeBlockRank() * (T::TOKENS / T::PAIR) : 0;
    for_bf16_boxes(p.x, ring.x() + skipped * STEP_BYTES, T::TOKENS, work.first_token + skipped, step,
                   [&](const TensorMap& map, char* to, int c0, int c1, int c2) {
                     if constexpr (T::PAIR > 1)
                       cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, ring.full(), 0b11, hint, to, c0, c1, c2);
                     else
                       cute::SM90_TMA_LOAD_3D::copy(&map, ring.full(), hint, to, c0, c1, c2);
                   });
  }

  template <class Copy>
  __device__ void for_weight_boxes(const Ring<T>& into, const Work& work, int step, Copy copy) const {
    const int row = work.expert * p.rows + work.first_row;
    if constexpr (T::DENSE)
      for_bf16_boxes(p.codes, into.codes(), T::ROWS, row, step, copy);
    else
      copy(p.codes, into.codes(), 0, step, row / 16);
    if constexpr (T::SCALE_BYTES > 0)
      copy(p.scales, into.scales(), step / T::Format::RECORD_STEPS * T::RECORD_WORDS, row / 16, 0);
  }

  template <class Copy>
  __device__ void for_bf16_boxes(const TensorMap& map, char* to, int rows, int row, int step, Copy copy) const {
    if (!p.stepwise) return copy(map, to, 0, row, step);
#pragma unroll 1
    for (int i = 0; i < T::STEPS; ++i) copy(map, to + i * rows * STEP_BYTES, 64 * (step + i), row, 0);
  }
};

}  // namespace mirgemm
