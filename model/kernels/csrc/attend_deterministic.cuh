// A decode step's norms, RoPE, store and attention in one launch, with the bits that a prefill gives the same row.
// A block takes up to 8 heads of one sequence, which share a KV head, and either one of the KV splits or all of them.
#pragma once

#include "pdl.cuh"
#include "prefill/splits.cuh"
#include "result.cuh"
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

  // The block's tiles go by split, and within a split by position.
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
  // Waits for all loads but the newest, and adds the new token to its stage.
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
  const int key = (tile + 1) * C::KEYS + threadIdx.x * PAGE, run_end = (tile / splits.RUN + 1) * C::RUN_KEYS;
  if (key < min(position, run_end) && threadIdx.x * __popc(used) < p.prefetched)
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
