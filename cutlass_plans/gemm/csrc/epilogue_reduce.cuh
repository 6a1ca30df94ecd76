// The epilogue of split-K. It adds the partial sums of the block's warps and of the cluster's blocks, in a fixed order,
// and writes BF16 or FP32 with no demand on N.
#pragma once

#include <cstring>
#include <cute/arch/cluster_sm90.hpp>

#include "cluster.cuh"
#include "epilogue.cuh"

namespace mirgemm {

template <class T>
struct ReduceEpilogue {
  static constexpr int PITCH = T::PITCH;
  static_assert(T::PARTIAL_BYTES <= T::PIPELINE_BYTES && T::ROWS <= T::CONSUMERS);

  const Params& p;
  const Work& work;
  Affine affine;
  TokenScales<T, T::CONSUMERS> token_scales;

  // The epilogue is made before the mainloop, so that this load is hidden behind it.
  __device__ ReduceEpilogue(const Params& p, const Work& work, const Role<T>&)
      : p(p), work(work), affine(Affine::of(p, work, threadIdx.x % T::ROWS)) {}

  __device__ void store(const Role<T>& role, const typename T::Accumulators& sums) const {
    synchronize<T::CONSUMERS>(1);
    share(role, sums);
    if (threadIdx.x < T::ROWS) affines()[threadIdx.x] = affine;
    token_scales.share();
    if (split() > 1)
      cute::cluster_sync();
    else
      synchronize<T::CONSUMERS>(1);

    // A thread takes two runs of four rows for one token. With a gate they are four gate rows and their up rows.
    // Without one, there is a run in each half of the tile.
    constexpr int RUNS = T::ROWS / 8;
    const int first = __clusterRelativeBlockRank() * T::CONSUMERS + threadIdx.x;
    for (int item = first; item < work.tokens * RUNS; item += split() * T::CONSUMERS) {
      const int token = item / RUNS, run = item % RUNS;
      const int row = p.gated ? run / 2 * 16 + run % 2 * 4 : 4 * run, apart = p.gated ? 8 : T::ROWS / 2;
      float y[2][4];
      gather(token, row, apart, y);
      if (p.gated) {
#pragma unroll
        for (int i = 0; i < 4; ++i) y[0][i] = apply_gate(p.gate, y[0][i], y[1][i]);
        write(token, work.first_row / 2 + 4 * run, y[0]);
      } else {
        write(token, work.first_row + row, y[0]);
        write(token, work.first_row + row + apart, y[1]);
      }
    }
    if (split() > 1) {  // a block must not exit while another still reads its shared memory
      __syncwarp();
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

 private:
  __device__ int split() const { return T::PERSISTENT ? 1 : p.split; }

  __device__ static Affine* affines() { return reinterpret_cast<Affine*>(shared_memory() + T::PIPELINE_BYTES); }

  // A block with only one tile has finished with its pipeline stages, so the partial sums take their place.
  __device__ static float* partials() {
    return T::PERSISTENT ? reinterpret_cast<float*>(affines() + T::ROWS) : reinterpret_cast<float*>(shared_memory());
  }

  __device__ void share(const Role<T>& role, const typename T::Accumulators& sums) const {
    const int token = T::lane() % 4 * 2;
    float* mine = partials() + (role.k_group * T::TOKENS + token) * PITCH + T::lane() / 4;
#pragma unroll
    for (int m = 0; m < T::WARP_TILES; ++m)
#pragma unroll
      for (int i = 0; i < 4 * T::OCTETS; ++i)
        if (T::TOKENS >= 8 || token + i % 2 < T::TOKENS)
          mine[(i / 4 * 8 + i % 2) * PITCH + 16 * role.row_tile(m) + i % 4 / 2 * 8] = sums[m][i];
  }

  // Adds two runs of four rows over the warps and blocks that split K, and applies the rows' scales and biases.
  __device__ void gather(int token, int row, int apart, float (&y)[2][4]) const {
    constexpr int BATCH = 4;  // partial sums that are loaded together
    const int parts = split() * T::K_GROUPS;
    float totals[2][4] = {};
    for (int first = 0; first < parts; first += BATCH) {
      float loaded[BATCH][2][4] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const int part = first + i; part < parts) {
          const float* from = partials() + (part % T::K_GROUPS * T::TOKENS + token) * PITCH + row;
          load_run(from, part / T::K_GROUPS, loaded[i][0]);
          load_run(from + apart, part / T::K_GROUPS, loaded[i][1]);
        }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
#pragma unroll
        for (int j = 0; j < 8; ++j) totals[j / 4][j % 4] += loaded[i][j / 4][j % 4];
    }
    const float factor = token_scales.of(token);
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j / 4][j % 4] = affines()[row + j / 4 * apart + j % 4](totals[j / 4][j % 4], factor);
  }

  // Four sums from the cluster's block `rank`. A persistent block has no cluster.
  __device__ static void load_run(const float* from, int rank, float (&to)[4]) {
    if constexpr (T::PERSISTENT)
      memcpy(to, __builtin_assume_aligned(from, 16), sizeof to);
    else
      cluster_load(cluster_address(from, rank), to);
  }

  // The residual is added by a reduction in memory, which waits for no load. Each output has one writer, so the result
  // is repeatable.
  __device__ void write(int token, int column, const float (&y)[4]) const {
    const int64_t at = (work.first_token + token) * p.out_stride + column;
    float* wide = static_cast<float*>(p.out) + at;
    __nv_bfloat16* narrow = static_cast<__nv_bfloat16*>(p.out) + at;
    const bool whole = column + 4 <= p.out_features;
    if (whole && p.fp32 && !p.accumulate && uintptr_t(wide) % 16 == 0) {
      *reinterpret_cast<float4*>(wide) = {y[0], y[1], y[2], y[3]};
    } else if (whole && !p.fp32 && uintptr_t(narrow) % 8 == 0) {
      const uint2 pairs{round_pair(y[0], y[1]), round_pair(y[2], y[3])};
      if (p.accumulate)
        asm volatile("red.global.add.noftz.v2.bf16x2 [%0], {%1, %2};" ::"l"(narrow), "r"(pairs.x), "r"(pairs.y)
                     : "memory");
      else
        *reinterpret_cast<uint2*>(narrow) = pairs;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (column + i >= p.out_features) break;
        if (p.fp32)
          wide[i] = p.accumulate ? __fadd_rn(wide[i], y[i]) : y[i];
        else
          narrow[i] = p.accumulate ? __hadd_rn(narrow[i], __float2bfloat16(y[i])) : __float2bfloat16(y[i]);
      }
    }
  }
};

}  // namespace mirgemm
