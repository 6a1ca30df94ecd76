// The ring of stages in shared memory, which the producers fill by TMA and the consumers empty.
#pragma once

#include "tile.cuh"

namespace mirgemm {

// One thread's place in the ring.
template <class T>
struct Ring {
  using Full = cutlass::arch::ClusterTransactionBarrier;
  using Empty = cutlass::arch::ClusterBarrier;

  int stage = 0;
  uint32_t phase = 0;

  __device__ static void initialize() {
    if (const int stage = threadIdx.x; stage < T::STAGES) {
#pragma unroll
      for (int operand = 0; operand < T::FULLS; ++operand) Full::init(Ring{stage}.full(operand), PRODUCERS / T::FULLS);
      Empty::init(Ring{stage}.empty(), T::WARPS * T::PAIR);
      cutlass::arch::fence_barrier_init();
    }
  }

  // [step][token][64], with the 128-byte swizzle: 16-byte chunk c of row r lies at c ^ (r % 8).
  __device__ char* x() const { return shared_memory() + stage * T::X_BYTES; }
  // [row tile][step][words], but BF16 lies like the activations.
  __device__ char* codes() const { return shared_memory() + T::CODES_AT + stage * T::CODE_BYTES; }
  // [row tile][record][g][words]
  __device__ char* scales() const { return shared_memory() + T::SCALES_AT + stage * T::SCALE_PITCH; }

  // The operands share one, unless the weight's producer must know when its own part has come.
  __device__ uint64_t* full(int operand) const {
    const auto barriers = reinterpret_cast<uint64_t*>(shared_memory() + T::RING_BYTES + T::EPILOGUE_BYTES);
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

  // Called by a whole warp. Each producer of a pair writes to both blocks, so both must hear.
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

// A lane's share of one step of one row tile, still packed.
template <class T>
struct Packed {
  using Format = typename T::Format;
  struct alignas(Format::SCALE_WORDS ? 4 * Format::SCALE_WORDS : 4) Scales {
    uint32_t words[Format::SCALE_WORDS ? Format::SCALE_WORDS : 1];
  };

  uint4 codes[Format::CODE_WORDS / 4];
  Scales scales;

  __device__ void load(const Ring<T>& ring, int row_tile, int step) {
    constexpr int LOADS = Format::CODE_WORDS / 4;
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      codes[i] =
          reinterpret_cast<const uint4*>(ring.codes())[((row_tile * T::STEPS + step) * LOADS + i) * 32 + T::lane()];
    if constexpr (Format::SCALE_WORDS > 0) {
      const int record = row_tile * T::RECORDS + step / Format::RECORD_STEPS;
      scales = reinterpret_cast<const Scales*>(ring.scales())[record * 8 + T::lane() / 4];
    }
  }

  __device__ void widen(int slice, Fragment& a) const { Format::widen(&codes[0].x, scales.words, slice, a); }
};

}  // namespace mirgemm
