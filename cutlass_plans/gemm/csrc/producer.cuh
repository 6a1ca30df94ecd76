// Two threads fill the pipeline by TMA, which gives zeros past the ends of K, of the rows and of the tokens. The weight
// has a thread of its own, since PDL lets it be loaded before the previous kernel has finished.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "pipeline.cuh"
#include "schedule.cuh"

namespace mirgemm {

constexpr int IN_FLIGHT = 2;  // stages that a paced tile asks for at once, until its pipeline is first full
constexpr int PIECE = 4096;   // bytes of one prefetch

template <class T>
struct Producer {
  using Hint = cute::TMA::CacheHintSm90;

  const Params& p;
  Pipeline<T> pipeline;
  int loads = 0;  // of the weight, so far

  __device__ void prefetch_tensor_maps() const {
    const auto prefetch = [](const TensorMap& map) {
      cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
    };
    prefetch(p.x);
    prefetch(p.codes);
    if constexpr (T::SCALE_BYTES > 0) prefetch(p.scales);
  }

  __device__ void load_weight(const Work& work) {
    // A weight that is read once should not push the activations out of L2.
    const auto hint = uint64_t(p.tokens <= T::TOKENS ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    const auto copy = [&](const TensorMap& map, char* to, int c0, int c1, int c2) {
      cute::SM90_TMA_LOAD_3D::copy(&map, pipeline.full(WEIGHT), hint, to, c0, c1, c2);
    };
    const int row = work.expert * p.rows + work.first_row;
    for (int k_block = work.first_k_block; k_block < work.end_k_block; k_block += T::K_BLOCKS, pipeline.advance()) {
      if constexpr (T::PACED) pace();
      pipeline.reserve(WEIGHT, T::CODE_BYTES + T::SCALE_BYTES);
      if constexpr (T::DENSE)
        for_boxes(p.codes, pipeline.codes(), T::ROWS, row, k_block, copy);
      else if constexpr (T::MATRICES)
        copy(p.codes, pipeline.codes(), 0, row / 16, k_block);
      else
        copy(p.codes, pipeline.codes(), 0, k_block, row / 16);
      if constexpr (T::SCALE_BYTES > 0)
        copy(p.scales, pipeline.scales(), k_block / T::Format::RECORD_K_BLOCKS * T::RECORD_WORDS, row / 16, 0);
    }
  }

  __device__ void load_x(const Work& work) {
    constexpr auto hint = uint64_t(Hint::EVICT_NORMAL);
    const auto copy = [&](const TensorMap& map, char* to, int c0, int c1, int c2) {
      if constexpr (T::PAIR > 1)
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, pipeline.full(X), 0b11, hint, to, c0, c1, c2);
      else
        cute::SM90_TMA_LOAD_3D::copy(&map, pipeline.full(X), hint, to, c0, c1, c2);
    };
    // Each block of a pair loads half of the tokens, for both.
    const int skipped = T::PAIR > 1 ? __clusterRelativeBlockRank() * (T::TOKENS / T::PAIR) : 0;
    for (int k_block = work.first_k_block; k_block < work.end_k_block; k_block += T::K_BLOCKS, pipeline.advance()) {
      pipeline.reserve(X, T::X_BLOCKS * p.tile_tokens * K_BLOCK_BYTES);
      for_boxes(p.x, pipeline.x() + skipped * K_BLOCK_BYTES, p.tile_tokens, work.first_token + skipped, k_block, copy);
    }
  }

  // Memory would be idle until the next GEMM starts, so the start of that GEMM's weight is fetched into L2.
  __device__ void prefetch_upcoming() const {
#pragma unroll 1
    for (int piece = blockIdx.x; piece < p.upcoming_bytes / PIECE; piece += gridDim.x)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p.upcoming + piece * PIECE), "n"(PIECE));
  }

 private:
  // The pipeline is first filled while the previous kernel still runs. If all stages were asked for at once, that
  // kernel's last loads would queue behind them for microseconds.
  __device__ void pace() {
    if (loads >= IN_FLIGHT && loads < T::STAGES)
      Pipeline<T>::Full::wait(Pipeline<T>{loads - IN_FLIGHT}.full(WEIGHT), 0);
    ++loads;
  }

  // Copies a stage of a swizzled operand, as one box or as one for each 128 bytes of a row: see `tensor_map.py`.
  template <class Copy>
  __device__ void for_boxes(const TensorMap& map, char* to, int rows, int row, int k_block, Copy copy) const {
    const int first = T::FP8 ? k_block / 2 : k_block;
    if (!p.box_per_k_block) return copy(map, to, 0, row, first);
#pragma unroll 1
    for (int i = 0; i < T::X_BLOCKS; ++i) copy(map, to + i * rows * K_BLOCK_BYTES, 64 * (first + i), row, 0);
  }
};

}  // namespace mirgemm
