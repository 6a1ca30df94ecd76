// The pipeline: stages in shared memory, which the producer warps fill by TMA and the consumer warps empty.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "tile.cuh"

namespace mirgemm {

// The stage that one thread has come to.
template <class T>
struct Pipeline {
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;

  int stage = 0;
  uint32_t phase = 0;

  __device__ static void initialize() {
    if (const int stage = threadIdx.x; stage < T::STAGES) {
#pragma unroll
      for (int operand = 0; operand < T::FULLS; ++operand)
        Full::init(Pipeline{stage}.full(operand), PRODUCERS / T::FULLS);
      Empty::init(Pipeline{stage}.empty(), T::WARPS * T::PAIR);
      cutlass::arch::fence_barrier_init();
    }
  }

  // [X_BLOCKS][token][128 bytes], with the 128-byte swizzle: 16-byte chunk c of row r lies at c ^ (r % 8).
  __device__ char* x() const { return shared_memory() + stage * T::X_BYTES; }
  // [row tile][K block][words], but BF16 lies like the activations.
  __device__ char* codes() const { return shared_memory() + T::CODES_AT + stage * T::CODE_BYTES; }
  // Of codes that are MATRICES.
  __device__ char* matrices(int row_tile, int k_block) const {
    return codes() + (k_block * T::ROW_TILES + row_tile) * 1024;
  }
  // [row tile][record][g][words]
  __device__ char* scales() const { return shared_memory() + T::SCALES_AT + stage * T::SCALE_PITCH; }

  // Both operands share one barrier, except in a paced tile, whose weight producer waits for its own loads.
  __device__ uint64_t* full(int operand) const {
    const auto barriers = reinterpret_cast<uint64_t*>(shared_memory() + T::PIPELINE_BYTES + T::EPILOGUE_BYTES);
    return barriers + operand % T::FULLS * T::STAGES + stage;
  }
  __device__ uint64_t* empty() const { return full(0) + T::FULLS * T::STAGES; }

  __device__ void wait_until_full() const {
#pragma unroll
    for (int operand = 0; operand < T::FULLS; ++operand) Full::wait(full(operand), phase);
  }

  // Waits until the stage is empty, and announces the bytes that one producer will bring.
  __device__ void reserve(Operand operand, int bytes) const {
    Empty::wait(empty(), phase ^ 1);
    Full::arrive_and_expect_tx(full(operand), bytes);
  }

  // Called by a whole warp. In a pair of blocks each producer writes to both, so the stage is released in both.
  __device__ void release() const {
    if constexpr (T::PAIR > 1)
      Empty::arrive(empty(), T::lane(), T::lane() < T::PAIR);
    else if (T::lane() == 0)
      Empty::arrive(empty());
  }

  __device__ void advance() {
    if (++stage == T::STAGES) stage = 0, phase ^= 1;
  }
};

// A lane's share of one K block of one row tile, still packed.
template <class T>
struct Packed {
  using Format = typename T::Format;
  struct alignas(Format::LANE_WORDS ? 4 * Format::LANE_WORDS : 4) Scales {
    uint32_t words[Format::LANE_WORDS ? Format::LANE_WORDS : 1];
  };

  uint32_t codes[T::CODE_WORDS];
  Scales scales;

  __device__ void load(const Pipeline<T>& pipeline, int row_tile, int k_block) {
    constexpr int LOADS = T::AS_IT_LIES ? 0 : T::CODE_WORDS / 4;  // of 16 bytes
    const int lane = T::lane();
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      uint4 words;
      if constexpr (T::MATRICES) {  // each lane names one row of one of the fragment's four matrices
        const auto tile = reinterpret_cast<const cute::uint128_t*>(pipeline.matrices(row_tile, k_block));
        cute::SM75_U32x4_LDSM_N::copy(tile[lane / 8 % 2 * 32 + (2 * i + lane / 16) * 8 + lane % 8], words.x, words.y,
                                      words.z, words.w);
      } else {
        words = reinterpret_cast<const uint4*>(
            pipeline.codes())[((row_tile * T::K_BLOCKS + k_block) * LOADS + i) * 32 + lane];
      }
      codes[4 * i] = words.x, codes[4 * i + 1] = words.y, codes[4 * i + 2] = words.z, codes[4 * i + 3] = words.w;
    }
    if constexpr (Format::SCALE_WORDS > 0) {
      const int record = row_tile * T::RECORDS + k_block / Format::RECORD_K_BLOCKS;
      const int word = (record * 8 + lane / 4) * Format::SCALE_WORDS + Format::first_word(lane % 4);
      scales = *reinterpret_cast<const Scales*>(pipeline.scales() + 4 * word);
    }
  }

  __device__ void dequantize(int slice, Fragment& a) const {
    if constexpr (T::FP8)
      Format::to_e4m3(codes, scales.words, slice, a);
    else
      Format::dequantize(codes, scales.words, slice, a);
  }
};

}  // namespace mirgemm
