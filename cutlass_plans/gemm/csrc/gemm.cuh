// out = gate(x W^T * column_scale + bias), for any format, tile and grouping. The last two warps load the
// operands, and the others multiply them. The emitted source includes one of the mainloops before this file.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "epilogue_reduce.cuh"
#include "epilogue_stream.cuh"
#include "pdl.cuh"
#include "producer.cuh"
#include "stream_k.cuh"

namespace mirgemm {

// A persistent block takes its run of stream-K's stages, if there is one, and then every n-th of the other tiles. Any
// other block has one tile.
template <class T, class Body>
__device__ void for_each_tile(const Params& p, Body body) {
  const StreamK<T> stream_k{p};
  uint32_t next = __clusterIdx().x + (T::STREAM_K ? p.stream_k_tiles : 0);
  int end = T::STREAM_K ? stream_k.first_stage(blockIdx.x + 1) : 0;  // of what is left of the run
#pragma unroll 1
  for (bool first = true;; first = false) {
    const int begin = T::STREAM_K ? stream_k.first_stage(blockIdx.x) : 0;
    const bool in_run = end > begin;
    const uint32_t index = in_run ? uint32_t(end - 1) / stream_k.tile_stages() : next;
    Work work = locate<T>(p, index);
    if (in_run) {
      const int tile_start = index * stream_k.tile_stages();
      work.end_k_block = min((end - tile_start) * T::K_BLOCKS, p.k_blocks);
      end = max(begin, tile_start);
      work.first_k_block = (end - tile_start) * T::K_BLOCKS;
    } else {
      next += __clusterGridDimInClusters().x;
    }
    if (work.tokens <= 0) {
      if (first) pdl_wait();  // a block with no work must wait too: see PDL's rules
      return;
    }
    body(work, first);
    if constexpr (!T::PERSISTENT) return;
    __syncwarp();  // without it the compiler takes the warp to have diverged, and uses no uniform registers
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
    if (first) pdl_wait();
    if (T::TOKENS <= 16) pdl_launch_dependents();  // beside a larger tile, the next kernel's loads only slow this one
    if (T::lane() == 0) producer.load_x(work);
    __syncwarp();
  });
  pdl_launch_dependents();
}

template <class T>
__device__ void consume(const Params& p) {
  using Epilogue = std::conditional_t<T::BUFFERS != 0, StreamEpilogue<T>, ReduceEpilogue<T>>;
  const Role<T> role{p.tile_tokens};
  Pipeline<T> pipeline;
  const auto stages = [](int k_blocks) { return (k_blocks + T::K_BLOCKS - 1) / T::K_BLOCKS; };
  for_each_tile<T>(p, [&](const Work& work, bool first) {
    Epilogue epilogue(p, work, role);
    if (first) pdl_wait();
    epilogue.token_scales.load(p, work);
    typename T::Accumulators sums = {};
    if constexpr (T::FOLDS) {  // split-K in one block, with a cluster's bits: each split from zero, then left to right
      for (int k_block = 0; k_block < p.k_blocks; k_block += p.split_k_blocks) {
        typename T::Accumulators split_sums = {};
        multiply(pipeline, role, stages(min(p.split_k_blocks, p.k_blocks - k_block)), split_sums);
#pragma unroll
        for (int i = 0; i < T::WARP_TILES * T::TOKENS / 2; ++i)
          sums[i % T::WARP_TILES][i / T::WARP_TILES] += split_sums[i % T::WARP_TILES][i / T::WARP_TILES];
      }
    } else {
      multiply(pipeline, role, stages(work.end_k_block - work.first_k_block), sums);
    }
    if constexpr (T::STREAM_K) {
      if (work.end_k_block < p.k_blocks) return StreamK<T>{p}.leave(sums);
      if (work.first_k_block > 0) StreamK<T>{p}.collect(work.first_k_block, sums);
    }
    epilogue.store(role, sums);
  });
  if constexpr (T::BUFFERS) Epilogue::drain();
  if constexpr (T::PAIR > 1) {  // this block must not exit while the other still releases its stages
    __syncwarp();
    cute::cluster_sync();
  }
}

template <class T>
__device__ void gemm(const Params& p) {
  if (threadIdx.x == T::CONSUMERS) Producer<T>{p}.prefetch_tensor_maps();
  Pipeline<T>::initialize();
  if constexpr (T::PAIR > 1)
    cute::cluster_sync();
  else
    __syncthreads();
  if (p.wait_for_offsets) pdl_wait();
  if (p.offsets) ExpertTable<T>::fill(p);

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
