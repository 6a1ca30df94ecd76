// What follows from the configuration that `emitter.py` writes: the roles of the warps, and the shared memory.
// `tiles.py` counts the same bytes, and the emitted source asserts that the two agree.
//
// The weight is the tensor cores' A operand and the tokens are their N side, so an accumulator is transposed: for each
// 8 tokens, lane 4g + t holds rows g and g + 8 of tokens 2t and 2t + 1.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/numeric_types.h>
#include <type_traits>

#include "formats_fp8.cuh"

namespace mirgemm {

constexpr int K_BLOCK_BYTES = 128;  // a K block is 64 of K, so this is one row of it in BF16
constexpr int STAGED_TOKENS = 64;
enum Operand { WEIGHT, X, PRODUCERS };  // a warp for each

template <class Config>
struct Tile : Config {
  using Format = typename Config::Format;
  using Instruction = typename Config::Instruction;
  static constexpr bool DENSE = std::is_same_v<typename Config::ElementWeight, cutlass::bfloat16_t>;
  static constexpr bool FP8 = std::is_same_v<typename Instruction::ElementB, cutlass::float_e4m3_t>;
  // The weight is of the instruction's own type, so it is not dequantized.
  static constexpr bool AS_IT_LIES = std::is_same_v<typename Config::ElementWeight, typename Instruction::ElementA>;
  // FP8 codes that are laid out for `wgmma`. A stage then has all row tiles of a K block together.
  static constexpr bool MATRICES =
      Format::FOR_FP8 && std::is_same_v<typename Config::ElementWeight, cutlass::float_e4m3_t>;
  // A lane's share of 16 rows by one K block of the weight.
  static constexpr int CODE_WORDS = cutlass::sizeof_bits<typename Config::ElementWeight>::value;

  static constexpr int ROW_TILES = Config::ROW_WARPS * Config::WARP_TILES, ROWS = 16 * ROW_TILES;
  static constexpr int WARPS = Config::ROW_WARPS * Config::K_GROUPS, CONSUMERS = 32 * WARPS;

  static constexpr int OCTETS = (Config::TOKENS + 7) / 8;  // groups of 8 tokens; a smaller tile repeats its tokens

  static constexpr int RECORDS = (Config::K_BLOCKS + Format::RECORD_K_BLOCKS - 1) / Format::RECORD_K_BLOCKS;
  static constexpr int RECORD_WORDS = 8 * Format::SCALE_WORDS;
  static constexpr int X_BLOCKS = Config::K_BLOCKS / (FP8 ? 2 : 1);  // a token's swizzled rows, in one stage
  static constexpr int X_BYTES = X_BLOCKS * Config::TOKENS * K_BLOCK_BYTES;
  static constexpr int CODE_BYTES = ROW_TILES * Config::K_BLOCKS * CODE_WORDS * 128;
  static constexpr int SCALE_BYTES = ROW_TILES * RECORDS * RECORD_WORDS * 4;
  static constexpr int SCALE_PITCH = (SCALE_BYTES + 127) / 128 * 128;

  static_assert(X_BYTES % 1024 == 0);  // the swizzle's period

  // The partial sums are [k group][token][row]. The padding spreads the tokens over the banks.
  static constexpr int PITCH = ROWS + 4, PARTIAL_BYTES = Config::K_GROUPS * Config::TOKENS * PITCH * 4;

  // Shared memory: the stages' activations, codes and scales, then the epilogue's own, then the barriers.
  static constexpr int CODES_AT = Config::STAGES * X_BYTES, SCALES_AT = CODES_AT + Config::STAGES * CODE_BYTES;
  static constexpr int PIPELINE_BYTES = (SCALES_AT + Config::STAGES * SCALE_PITCH + 1023) / 1024 * 1024;
  static constexpr int STAGING_BYTES = Config::BUFFERS ? WARPS / 4 * Config::BUFFERS * STAGED_TOKENS * 128
                                                       : ROWS * 8 + Config::PERSISTENT * PARTIAL_BYTES;
  static constexpr int EPILOGUE_BYTES = STAGING_BYTES + FP8 * (Config::BUFFERS ? WARPS / 4 : 1) * Config::TOKENS * 4;
  static constexpr int FULLS = Config::PACED ? PRODUCERS : 1;  // barriers that tell when a stage is full
  static constexpr int SHARED_BYTES = PIPELINE_BYTES + EPILOGUE_BYTES + Config::STAGES * (FULLS + 1) * 8;

  using Accumulators = typename Instruction::ElementC[Config::WARP_TILES][4 * OCTETS];

  // The shuffle tells the compiler that all lanes agree, so that it keeps addresses in uniform registers.
  __device__ static int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
  __device__ static int lane() { return threadIdx.x % 32; }
};

// A consumer warp takes every ROW_WARPS-th tile of 16 rows, and every K_GROUPS-th K block.
template <class T>
struct Role {
  int tile_tokens;  // as in `Params`
  int row_warp = T::warp() % T::ROW_WARPS;
  int k_group = T::K_GROUPS == 1 ? 0 : T::warp() / T::ROW_WARPS;

  __device__ int row_tile(int i) const { return i * T::ROW_WARPS + row_warp; }
  __device__ int k_block(int i) const { return i * T::K_GROUPS + k_group; }
};

__device__ inline char* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

}  // namespace mirgemm
