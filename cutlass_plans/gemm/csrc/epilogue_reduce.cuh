// The epilogue for few tokens. It adds, in a fixed order, the sums of the warps and of the cluster's blocks that shared
// K, and writes any N in either type.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "epilogue.cuh"

namespace mirgemm {

template <class T>
struct ReduceEpilogue {
  static constexpr int PITCH = T::PITCH;
  static_assert(T::PARTIAL_BYTES <= T::RING_BYTES && T::ROWS <= T::CONSUMERS);

  const Params& p;
  const Work& work;
  Affine affine;

  // Made before the mainloop, which hides this load.
  __device__ ReduceEpilogue(const Params& p, const Work& work, const Role<T>&)
      : p(p), work(work), affine(Affine::of(p, work, threadIdx.x % T::ROWS)) {}

  __device__ void store(const Role<T>& role, const typename T::Accumulators& sums) const {
    synchronize<T::CONSUMERS>(1);
    share(role, sums);
    if (threadIdx.x < T::ROWS) affines()[threadIdx.x] = affine;
    if (split() > 1)
      cute::cluster_sync();
    else
      synchronize<T::CONSUMERS>(1);

    // A thread takes two runs of four rows of a token: a gate's and its up's, or one from each half of the tile.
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
    if (split() > 1) {  // a block's shared memory must outlive its readers
      __syncwarp();
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }

 private:
  __device__ int split() const { return T::PERSISTENT ? 1 : p.split; }

  __device__ static Affine* affines() { return reinterpret_cast<Affine*>(shared_memory() + T::RING_BYTES); }

  // A block with only one tile has no more use for its ring.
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

  __device__ void gather(int token, int row, int apart, float (&y)[2][4]) const {
    constexpr int BATCH = 4;  // parts in flight together
    const int parts = split() * T::K_GROUPS;
    float4 totals[2] = {};
    for (int first = 0; first < parts; first += BATCH) {
      float4 loaded[BATCH][2] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const int part = first + i; part < parts) {
          const float* from = partials() + (part % T::K_GROUPS * T::TOKENS + token) * PITCH + row;
          if (split() > 1) from = static_cast<const float*>(__cluster_map_shared_rank(from, part / T::K_GROUPS));
          loaded[i][0] = *reinterpret_cast<const float4*>(from);
          loaded[i][1] = *reinterpret_cast<const float4*>(from + apart);
        }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
#pragma unroll
        for (int j = 0; j < 8; ++j) (&totals[j / 4].x)[j % 4] += (&loaded[i][j / 4].x)[j % 4];
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) y[j / 4][j % 4] = affines()[row + j / 4 * apart + j % 4]((&totals[j / 4].x)[j % 4]);
  }

  // Each output has one writer, so adding in memory is as repeatable as a load and a store, and waits for nothing.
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
        asm volatile("red.global.add.noftz.v2.bf16x2 [%0], {%1, %2};" ::"l"(narrow), "r"(pairs.x), "r"(pairs.y));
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
