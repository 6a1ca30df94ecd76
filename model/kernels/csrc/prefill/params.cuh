// The argument of the prefill kernel, whose twin is in `prefill.py`, and the parts of its shared memory.
#pragma once

#include <cuda_bf16.h>
#include <cutlass/arch/barrier.h>

#include <cstdint>
#include <type_traits>

#include "splits.cuh"

namespace mirgemm {

using bf16 = __nv_bfloat16;

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct Params {
  TensorMap q_map, page_map;
  bf16* out;
  const char* pages;
  float* partials;     // of KV splits: see `epilogue.cuh`
  unsigned* arrivals;  // [block]: the splits that have been written
  unsigned* ticket;    // the work that has been handed out
  const int *table, *starts, *lengths;
  const float *sinks, *kv_scales;
  int64_t table_stride;
  int sequences, window;
  float scale;
};

constexpr int PAGE = 16;
constexpr float NO_PEAK = -1e30f;  // finite, so that two of them subtract to 0
enum Half { KEY, VALUE };

// Some consecutive tokens of a sequence, with all the heads that share one KV head, and the keys that they are to see.
// Row r of its queries is head r % GROUP of token r / GROUP.
struct Work {
  int tokens;  // 0 once there is no more work
  int sequence, kv_head;
  int first_token;           // its number in the batch
  int position;              // of that token
  int first_stored, length;  // the sequence's keys. Any other slot may hold NaN.
  int begin, end;            // the keys that some row sees
  int first_tile, end_tile;  // of this KV split. Tile t has the keys from t * KEYS on.
  int split, splits;
  int slot;                 // of the first of these splits, among all that are merged in memory
  int fixed;                // with C::FIXED, the split of `splits.cuh`. The two numbers of tiles then count its steps.
  unsigned earlier, later;  // a bit for each fixed split that the block takes before and after it, for the same rows
};

template <class C>
__device__ int tile_at(const Work& work, int step) {
  return C::FIXED ? FixedSplits<C>::tile_at(step, work.fixed) : step;
}

// The merged sums of a work's earlier fixed splits. Each thread reads only what it has written.
template <class C>
struct Carried {
  float4 values[C::DIM / 8][128 * C::WARPGROUPS];
  float weights[128 * C::WARPGROUPS];  // four lanes have the same two peaks and two totals, and each keeps one
};

// The barriers of a pipeline: a stage is full once it has been written, and empty once all have read it.
template <int STAGES>
struct Barriers {
  cutlass::arch::ClusterTransactionBarrier full[STAGES];
  cutlass::arch::ClusterBarrier empty[STAGES];

  __device__ void initialize(int writers, int readers) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) full[stage].init(writers), empty[stage].init(readers);
  }
};

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
__device__ inline int ceil_div(unsigned a, unsigned b) { return (a + b - 1) / b; }

// The stage of a pipeline that a warp has come to.
template <int STAGES>
struct Pipeline {
  Barriers<STAGES>& barriers;
  int stage = 0;
  uint32_t phase = 0;

  __device__ auto& full() const { return barriers.full[stage]; }
  __device__ void wait_until_full() const { full().wait(phase); }
  __device__ void wait_until_empty() const { barriers.empty[stage].wait(phase ^ 1); }
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  // For a stage that `wgmma` has read, one lane answers for its warp.
  __device__ void release() {
    if (lane() == 0) barriers.empty[stage].arrive();
    advance();
  }
  __device__ void release_by_thread() { barriers.empty[stage].arrive(), advance(); }
};

// The GEMMs' warpgroups meet at this barrier. CUTLASS numbers those of `NamedBarrier` from 8.
constexpr int CONSUMER_BARRIER = 1;

template <class C>
struct Shared {
  static constexpr int ROWS = 64 * C::WARPGROUPS, TOKENS = ROWS / C::GROUP;
  static constexpr int CONSUMERS = 128 * C::WARPGROUPS;
  static constexpr int LOADERS = C::FP8 ? 2 : 1;  // warps for the keys, and as many for the values
  static constexpr int CHUNKS = C::DIM / 64, PAGES = C::KEYS / PAGE;
  static constexpr int WORKS = 2;

  // A row of 64 features has the 128-byte swizzle: its 16-byte piece i lies at i ^ (row % 8).
  bf16 queries[C::QUERY_STAGES][CHUNKS][ROWS][64];
  bf16 tiles[2][C::STAGES][C::KEYS / 8][CHUNKS][8][64];
  uint2 fp8_pages[2][PAGES][C::FP8 ? PAGE * C::DIM / 8 : 1];
  std::conditional_t<C::CARRIES_IN_SHARED, Carried<C>, char> carried;
  Work works[WORKS];
  float sinks[C::KV_HEADS * C::GROUP], kv_scales[C::KV_HEADS][2];

  Barriers<C::QUERY_STAGES> query_barriers;
  Barriers<C::STAGES> tile_barriers[2];
  Barriers<WORKS> work_barriers;
  cutlass::arch::ClusterTransactionBarrier fp8_barriers[2][PAGES];

  __device__ static Shared& get() {
    extern __shared__ __align__(1024) char bytes[];
    static_assert(sizeof(Shared) <= C::SHARED_BYTES);
    return *reinterpret_cast<Shared*>(bytes);
  }

  __device__ static void sync_consumers() {
    asm volatile("bar.sync %0, %1;" ::"n"(CONSUMER_BARRIER), "n"(CONSUMERS) : "memory");
  }

  // Where 8 neighbouring features of a key or a value lie in a stage.
  __device__ uint4& piece(int half, int stage, int key, int feature) {
    return reinterpret_cast<uint4*>(tiles[half][stage][key / 8][feature / 64][key % 8])[feature % 64 / 8 ^ key % 8];
  }
};

}  // namespace mirgemm
