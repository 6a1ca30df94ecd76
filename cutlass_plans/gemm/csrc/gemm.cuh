// out = gate(x W^T * column_scale + bias), for any format, tile and grouping. The last warps produce; the others
// consume. The emitted source includes one of the two mainloops before this file.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "epilogue_reduce.cuh"
#include "epilogue_stream.cuh"
#include "producer.cuh"

namespace mirgemm {

// Dependent launch. Before the wait a kernel may read weights, and nothing else. It lets the next one start only
// after the wait, so that one may also read all that this one was given.
__device__ inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A persistent block takes every n-th tile. Any other has one.
template <class T, class Body>
__device__ void for_each_tile(const Params& p, Body body) {
  const uint32_t first = __clusterIdx().x;
#pragma unroll 1
  for (uint32_t index = first;; index += __clusterGridDimInClusters().x) {
    const Work work = locate<T>(p, index);
    if (work.tokens <= 0) {
      if (index == first) wait_for_previous_kernel();  // the next kernel counts on it
      return;
    }
    body(work, index == first);
    if constexpr (!T::PERSISTENT) return;
  }
}

template <class T>
__device__ void produce_weight(const Params& p) {
  Producer<T> producer{p};
  for_each_tile<T>(p, [&](const Work& work, bool) {
    if (T::lane() == 0) producer.load_weight(work);
    __syncwarp();
  });
  if (T::PACED && T::lane() == 0) producer.prefetch_upcoming();
}

template <class T>
__device__ void produce_x(const Params& p) {
  Producer<T> producer{p};
  for_each_tile<T>(p, [&](const Work& work, bool first) {
    if (first) wait_for_previous_kernel();
    if (T::TOKENS <= 16) let_next_kernel_start();  // with more, its loads would only get in the way
    if (T::lane() == 0) producer.load_x(work);
    __syncwarp();
  });
  let_next_kernel_start();
}

template <class T>
__device__ void consume(const Params& p) {
  using Epilogue = std::conditional_t<T::BUFFERS != 0, StreamEpilogue<T>, ReduceEpilogue<T>>;
  const Role<T> role;
  Ring<T> ring;
  const auto stages = [](int steps) { return (steps + T::STEPS - 1) / T::STEPS; };
  for_each_tile<T>(p, [&](const Work& work, bool first) {
    const Epilogue epilogue(p, work, role);
    if (first) wait_for_previous_kernel();
    typename T::Accumulators sums = {};
    if constexpr (T::FOLDS) {  // as a cluster would: each segment from zero, and the segments from left to right
      for (int step = 0; step < p.steps; step += p.segment_steps) {
        typename T::Accumulators segment = {};
        multiply(ring, role, stages(min(p.segment_steps, p.steps - step)), segment);
#pragma unroll
        for (int i = 0; i < T::WARP_TILES * T::TOKENS / 2; ++i)
          sums[i % T::WARP_TILES][i / T::WARP_TILES] += segment[i % T::WARP_TILES][i / T::WARP_TILES];
      }
    } else {
      multiply(ring, role, stages(work.end_step - work.first_step), sums);
    }
    epilogue.store(role, sums);
  });
  if constexpr (T::BUFFERS) Epilogue::drain();
  if constexpr (T::PAIR > 1) {  // the other block may still release this one's stages
    __syncwarp();
    cute::cluster_sync();
  }
}

template <class T>
__device__ void gemm(const Params& p) {
  if (threadIdx.x == T::CONSUMERS)
    for (const TensorMap* map = &p.x; map <= (T::SCALE_BYTES ? &p.scales : &p.codes); ++map)
      Producer<T>::prefetch(*map);
  Ring<T>::initialize();
  if constexpr (T::PAIR > 1)
    cute::cluster_sync();
  else
    __syncthreads();
  if (p.fresh_offsets) wait_for_previous_kernel();

  if (T::warp() >= T::WARPS) {
    if constexpr (T::CONSUMER_REGISTERS > 0) cutlass::arch::warpgroup_reg_dealloc<T::PRODUCER_REGISTERS>();
    if (T::warp() == T::WARPS) produce_weight<T>(p);
    if (T::warp() == T::WARPS + 1) produce_x<T>(p);
  } else {
    if constexpr (T::CONSUMER_REGISTERS > 0) cutlass::arch::warpgroup_reg_alloc<T::CONSUMER_REGISTERS>();
    consume<T>(p);
  }
}

}  // namespace mirgemm
