// A decode step's norms, RoPE, store and attention in one launch, with the bits that a prefill gives the same row.
// A block takes up to 8 heads of one sequence, which share a KV head, and either one of the KV splits or all of them.
#pragma once

#include "pdl.cuh"
#include "prefill/splits.cuh"
#include "tile.cuh"

namespace mirgemm {

constexpr int STAGES = 3;  // keys and values take them in turn
constexpr int NO_TILE = 1 << 23;

template <class C>
struct TileShared {
  Stage<C> stages[STAGES];
  Scores<C> scores;
  NewToken<C, bf16> token;
};

// The merged splits, for the features and heads that a lane has in `SplitSoftmax`.
template <class C>
class Result {
  static constexpr int SLICES = SplitSoftmax<C>::SLICES, THREADS = 32 * C::WARPS;
  using Partials = Partial[SLICES][2];

  Partials all;

 public:
  __device__ Result() {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; ++i) all[i / 2][i % 2] = {{}, NO_PEAK, 0};
  }

  __device__ void add(const Partials& split) {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; ++i) {
      Partial& sum = all[i / 2][i % 2];
      const Partial& next = split[i / 2][i % 2];
      const Merge merge(sum.peak, next.peak);
      merge(sum.values.x, next.values.x), merge(sum.values.y, next.values.y), merge(sum.total, next.total);
    }
  }

  // Leaves this block's split in memory. The last of the `used` splits to arrive takes them all, and returns true.
  __device__ bool gather(const Params& p, unsigned used) {
    const int heads = blockIdx.y * gridDim.x + blockIdx.x;
    const auto at = [&](int split, int i) {
      return reinterpret_cast<float4*>(p.partials + ((heads * C::SPLITS + split) * 2 * SLICES + i) * THREADS) +
             threadIdx.x;
    };
    const bool is_real = lane() % 4 * 2 < C::HEADS;
#pragma unroll
    for (int i = 0; i < 2 * SLICES; ++i)
      if (is_real) *at(blockIdx.z, i) = reinterpret_cast<const float4&>(all[i / 2][i % 2]);
    __syncthreads();
    const unsigned others = __popc(used) - 1;  // the counter wraps to zero with the last arrival
    unsigned before = ~0u;
    if (threadIdx.x == 0)
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(p.arrivals + heads), "r"(others)
                   : "memory");
    if (!__syncthreads_or(before == others)) return false;
    merge_all(is_real ? used : 0, [&](int split, int i) { return __ldcg(at(split, i)); });
    return true;
  }

  // Takes a few splits at once, to hide the way to them.
  template <class Load>
  __device__ void merge_all(unsigned left, Load load) {
    constexpr int BATCH = 4;
    *this = {};
#pragma unroll 1
    while (left) {
      Partials next[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j, left &= left - 1)
#pragma unroll
        for (int i = 0; i < 2 * SLICES; ++i) {
          const float4 one = left ? load(__ffs(left) - 1, i) : float4{0, 0, NO_PEAK, 0};
          next[j][i / 2][i % 2] = {{one.x, one.y}, one.z, one.w};
        }
#pragma unroll
      for (const Partials& split : next) add(split);
    }
  }

  __device__ void write(bf16* out, const float (&sinks)[2], float value_scale) const {
#pragma unroll
    for (int i = 0; i < 2 * SLICES; ++i)
      if (const int head = lane() % 4 * 2 + i % 2; head < C::HEADS) {
        const Partial& sum = all[i / 2][i % 2];
        const float factor = final_factor(sum.peak, sum.total, sinks[i % 2], value_scale);
        out[head * C::DIM + SplitSoftmax<C>::feature(i / 2, 0)] = sum.values.x * factor;
        out[head * C::DIM + SplitSoftmax<C>::feature(i / 2, 1)] = sum.values.y * factor;
      }
  }
};

template <class C>
__device__ void attend_deterministic(const Params& p) {
  extern __shared__ __align__(128) char bytes[];
  auto& shared = *reinterpret_cast<TileShared<C>*>(bytes);
  static_assert(sizeof(shared) <= C::SHARED_BYTES);
  const int first_head = blockIdx.x * C::HEADS, kv_head = first_head / C::GROUP;
  const int64_t row = blockIdx.y;
  const int length = p.lengths[row], slot = p.slots[row], position = length - 1, begin = max(length - p.window, 0);
  const int* table = p.table + row * p.table_stride;
  const FixedSplits<C> splits(begin, length);
  const unsigned used = splits.used(), own = gridDim.z > 1 ? used & 1 << blockIdx.z : used;
  if (!own && (used || blockIdx.z)) return;  // the first block writes a padding row's zeros

  const auto first_among = [&](unsigned some) { return some ? splits.first_of(__ffs(some) - 1) : NO_TILE; };
  const auto after = [&](int tile) {
    if (const int next = splits.after(tile); tile == NO_TILE || next < splits.end) return min(next, NO_TILE);
    return first_among(own & -2 << splits.split_of(tile));
  };
  struct Ids {
    int of[Stage<C>::PAGES];
  };
  const auto ids_of = [&](int tile) {
    Ids ids;
#pragma unroll
    for (int page = 0; page < Stage<C>::PAGES; ++page) {
      const int key = tile * C::KEYS + Stage<C>::own_key(page);
      ids.of[page] = key + PAGE > begin && key < position ? table[unsigned(key) / PAGE] : 0;
    }
    return ids;
  };
  const auto load = [&](int stage, int kind, int tile, const Ids& ids) {
    const int first = tile * C::KEYS;
    if (tile != NO_TILE) shared.stages[stage].load(p, ids.of, kv_head, kind, begin - first, position - first);
    cute::cp_async_fence();
  };
  // Waits for the older of the two loads in flight, and adds the new token to its stage.
  const auto await = [&](int stage, int kind, int tile) {
    if (tile == position / C::KEYS && threadIdx.x < Stage<C>::PIECES)
      shared.stages[stage].pieces[position % C::KEYS][threadIdx.x] = shared.token.piece(kind, threadIdx.x);
    cute::cp_async_wait<1>();
    __syncthreads();
  };

  int tile = first_among(own), next = after(tile);
  Ids ids = ids_of(tile), next_ids = ids_of(next);
  load(0, KEY, tile, ids), load(1, VALUE, tile, ids), load(2, KEY, next, next_ids);
  // The rest of the first run goes to L2, as far as there is room.
  if (const int key = (tile + 1) * C::KEYS + threadIdx.x * PAGE;
      key < position && splits.split_of(key / C::KEYS) == splits.split_of(tile) &&
      threadIdx.x * __popc(used) < p.prefetched)
    prefetch_page<C>(p, table[key / PAGE], kv_head);
  const Rope<C> rope(p, position);
  const float key_scale = scale_of<C>(p, kv_head, KEY), value_scale = scale_of<C>(p, kv_head, VALUE);
  const float2 inverse_scales = {__frcp_rn(key_scale), __frcp_rn(value_scale)};
  const float* sinks_from = p.sinks + first_head;
  const float sinks[2] = {sinks_from[lane() % 4 * 2 % C::HEADS], sinks_from[(lane() % 4 * 2 + 1) % C::HEADS]};

  pdl_wait();
  pdl_launch_dependents();
  shared.token.prepare(p, rope, row, first_head, inverse_scales);
  __syncthreads();
  if (first_head % C::GROUP == 0 && own >> splits.split_of(position / C::KEYS) & 1)
    shared.token.store(p, slot, kv_head);
  const Queries<C> queries(shared.token);

  SplitSoftmax<C> softmax;
  Result<C> result;
  int keys = 0, values = 1, spare = 2;
#pragma unroll 1
  for (bool is_first = true; tile != NO_TILE; is_first = false) {
    const int later = after(next);
    const Ids later_ids = ids_of(later);
    await(keys, KEY, tile);
    if (!is_first) load(spare, KEY, next, next_ids);
    queries.score(shared.stages[keys], begin - tile * C::KEYS, length - tile * C::KEYS, shared.scores);
    await(values, VALUE, tile);
    load(keys, VALUE, next, next_ids);
    softmax.add(shared.scores, __fmul_rn(p.scale, key_scale), shared.stages[values]);
    if (next != splits.after(tile)) {
      Partial sums[softmax.SLICES][2];
      softmax.finish(sums), result.add(sums), softmax = {};
    }
    const int freed = values;
    values = keys, keys = spare, spare = freed;
    tile = next, next = later, next_ids = later_ids;
  }
  if (own == used || result.gather(p, used))
    result.write(p.out + (row * C::KV_HEADS * C::GROUP + first_head) * C::DIM, sinks, value_scale);
}

}  // namespace mirgemm
