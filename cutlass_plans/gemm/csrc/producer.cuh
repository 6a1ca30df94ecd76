// Two threads fill the ring by TMA, which gives zeros past the ends of K, of the rows and of the tokens. The weight has
// a thread of its own, since it need not wait for the kernel ahead.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "ring.cuh"
#include "schedule.cuh"

namespace mirgemm {

constexpr int IN_FLIGHT = 2;  // stages, while a paced ring first fills
constexpr int PIECE = 4096;   // bytes of one prefetch

template <class T>
struct Producer {
  using Hint = cute::TMA::CacheHintSm90;

  const Params& p;
  Ring<T> ring;
  int loads = 0;  // of the weight, so far

  __device__ static void prefetch(const TensorMap& map) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
  }

  __device__ void load_weight(const Work& work) {
    // A weight that is read once should not push the activations out of L2.
    const auto hint = uint64_t(p.tokens <= T::TOKENS ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    const auto copy = [&](const TensorMap& map, char* to, int c0, int c1, int c2) {
      cute::SM90_TMA_LOAD_3D::copy(&map, ring.full(WEIGHT), hint, to, c0, c1, c2);
    };
    const int row = work.expert * p.rows + work.first_row;
    for (int step = work.first_step; step < work.end_step; step += T::STEPS, ring.advance()) {
      if constexpr (T::PACED) pace();
      ring.reserve(WEIGHT, T::CODE_BYTES + T::SCALE_BYTES);
      if constexpr (T::DENSE)
        for_bf16_boxes(p.codes, ring.codes(), T::ROWS, row, step, copy);
      else
        copy(p.codes, ring.codes(), 0, step, row / 16);
      if constexpr (T::SCALE_BYTES > 0)
        copy(p.scales, ring.scales(), step / T::Format::RECORD_STEPS * T::RECORD_WORDS, row / 16, 0);
    }
  }

  __device__ void load_x(const Work& work) {
    constexpr auto hint = uint64_t(Hint::EVICT_NORMAL);
    const auto copy = [&](const TensorMap& map, char* to, int c0, int c1, int c2) {
      if constexpr (T::PAIR > 1)
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, ring.full(X), 0b11, hint, to, c0, c1, c2);
      else
        cute::SM90_TMA_LOAD_3D::copy(&map, ring.full(X), hint, to, c0, c1, c2);
    };
    // Each block of a pair loads half of the tokens, for both.
    const int skipped = T::PAIR > 1 ? __clusterRelativeBlockRank() * (T::TOKENS / T::PAIR) : 0;
    for (int step = work.first_step; step < work.end_step; step += T::STEPS, ring.advance()) {
      ring.reserve(X, T::X_BYTES);
      for_bf16_boxes(p.x, ring.x() + skipped * STEP_BYTES, T::TOKENS, work.first_token + skipped, step, copy);
    }
  }

  // Memory would be idle until the next product starts, so L2 is asked for the start of its weight.
  __device__ void prefetch_upcoming() const {
#pragma unroll 1
    for (int piece = blockIdx.x; piece < p.upcoming_pieces; piece += gridDim.x)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p.upcoming + piece * PIECE), "n"(PIECE));
  }

 private:
  // The ring is first filled while the kernel ahead still runs. If all its stages were asked for at once, each of that
  // kernel's last loads would queue behind them for microseconds.
  __device__ void pace() {
    if (loads >= IN_FLIGHT && loads < T::STAGES) Ring<T>::Full::wait(Ring<T>{loads - IN_FLIGHT}.full(WEIGHT), 0);
    ++loads;
  }

  template <class Copy>
  __device__ void for_bf16_boxes(const TensorMap& map, char* to, int rows, int row, int step, Copy copy) const {
    if (!p.stepwise) return copy(map, to, 0, row, step);
#pragma unroll 1
    for (int i = 0; i < T::STEPS; ++i) copy(map, to + i * rows * STEP_BYTES, 64 * (step + i), row, 0);
  }
};

}  // namespace mirgemm
