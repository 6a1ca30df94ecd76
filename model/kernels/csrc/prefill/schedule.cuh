// Deals the work to persistent blocks. Only the GPU knows the batch's sizes, so one warp of each block derives the same
// list from them, a lane for a sequence.
//
// A sequence with at least twice a block's share of the batch's keys gets KV splits. These come first in the list, and
// are no more than the blocks, or C::SPLITS / 2 times as many if they are fixed. That bounds their partial results.
// Block b begins with item b, and further items go to whoever asks first.
#pragma once

#include "params.cuh"

namespace mirgemm {

constexpr int CACHED_BYTES = 24 << 20;  // of keys and values that stay in L2

template <class C>
class Schedule {
  static constexpr int TOKENS = Shared<C>::TOKENS, FEW_TOKENS = 64 / C::GROUP;  // of an item

  struct Sequence {
    int start, count, length;
  };

  struct Cursor {
    int sequence = 0, item = 0;  // the first of 32 sequences, and the items before them
  };

  const Params& p;
  bool is_small;  // whether the batch is so small that an item has the rows of one warpgroup, to be done sooner
  int share;      // in tiles of keys
  int split_items = 0, items = 0;
  Cursor cursor;

 public:
  __device__ explicit Schedule(const Params& p) : p(p) {
    int tiles = 0, small_tiles = 0;
#pragma unroll 1
    for (int first = 0; first < p.sequences; first += 32) {
      const Sequence mine = read(first + lane());
      tiles += ceil_div(mine.count, TOKENS) * C::KV_HEADS * key_tiles(mine);
      small_tiles += ceil_div(mine.count, FEW_TOKENS) * C::KV_HEADS * key_tiles(mine);
    }
    tiles = __reduce_add_sync(~0u, tiles), small_tiles = __reduce_add_sync(~0u, small_tiles);
    is_small = small_tiles <= 4 * gridDim.x;
    share = max(ceil_div(is_small ? small_tiles : tiles, gridDim.x), 1);
#pragma unroll 1
    for (int first = 0; first < p.sequences; first += 32) {
      const Sequence mine = read(first + lane());
      split_items += items_of(mine, true), items += items_of(mine, false);
    }
    split_items = __reduce_add_sync(~0u, split_items), items = split_items + __reduce_add_sync(~0u, items);
  }

  // Each item is followed by one call of this, so the counter wraps to zero with the last.
  __device__ int next_item() const {
    if (items <= gridDim.x) return items;
    return gridDim.x + __shfl_sync(~0u, lane() == 0 ? atomicInc(p.ticket, items - 1) : 0, 0);
  }

  // One lane writes `work`. Items must be asked for in ascending order.
  __device__ void describe(int item, Work& work) {
    if (item >= items) {
      if (lane() == 0) work.tokens = 0;
      return;
    }
    const bool is_split = item < split_items;
    if (!is_split) item -= split_items;
    Sequence mine;
    int own, through;  // the items of this lane's sequence, and those up to its end
#pragma unroll 1
    for (;; cursor.sequence += 32) {
      mine = read(cursor.sequence + lane());
      through = own = items_of(mine, is_split);
      const int end = cursor.item + __reduce_add_sync(~0u, own);
      if (item < end) break;
      cursor.item = end;
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      if (const int earlier = __shfl_up_sync(~0u, through, distance); lane() >= distance) through += earlier;
    const int index = item - cursor.item - (through - own);
    if (index >= 0 && index < own) describe(cursor.sequence + lane(), mine, item, index, work);
    if (is_split) cursor = {};
  }

  // Whether the rows of the block's `previous` work have another fixed split. If so, one lane writes `work`.
  __device__ static bool describe_later_split(const Work& previous, Work& work) {
    const unsigned later = C::FIXED ? previous.later : 0;
    if (later && lane() == 0) work = previous, fix(work, __ffs(later) - 1);
    return later;
  }

 private:
  __device__ static void fix(Work& work, int split) {
    const FixedSplits<C> tiles(work.begin, work.end);
    const unsigned own = work.splits == 1 ? tiles.used() : 0;
    work.fixed = split, work.earlier = own % (1 << split), work.later = own & -2 << split;
    work.first_tile = tiles.steps_before(tiles.first, split), work.end_tile = tiles.steps_before(tiles.end, split);
  }

  __device__ unsigned fixed_splits(const Sequence& sequence) const {
    return FixedSplits<C>(max(sequence.length - sequence.count + 1 - p.window, 0), sequence.length).used();
  }

  __device__ Sequence read(int index) const {
    if (index >= p.sequences) return {};
    const int start = __ldg(p.starts + index);
    return {start, __ldg(p.starts + index + 1) - start, __ldg(p.lengths + index)};
  }

  __device__ int key_tiles(const Sequence& sequence) const {
    return ceil_div(min(sequence.length, p.window + TOKENS), C::KEYS);
  }

  __device__ int query_tiles(const Sequence& sequence) const {
    return is_small ? ceil_div(sequence.count, FEW_TOKENS) : ceil_div(sequence.count, TOKENS);
  }

  // One block merges all splits, and reads a split's rows as fast as it would so many keys. So the time is that of
  // keys / splits + rows * splits, which is least at the root of keys / rows.
  __device__ int splits_of(const Sequence& sequence) const {
    const unsigned tiles = key_tiles(sequence);
    if (tiles < max(2 * share, C::FIXED ? 6 : 4)) return 1;
    if (C::FIXED) return __popc(fixed_splits(sequence));
    const int rows = max(min(sequence.count, is_small ? FEW_TOKENS : TOKENS) * C::GROUP, 16);
    const int best = tiles * C::KEYS * rsqrtf(tiles * C::KEYS * float(rows)) + 0.5f;
    return best < 3 ? 1 : min(tiles / share, best);
  }

  __device__ int items_of(const Sequence& sequence, bool is_split) const {
    const int splits = splits_of(sequence);
    return splits > 1 == is_split ? query_tiles(sequence) * C::KV_HEADS * splits : 0;
  }

  // A sequence's last rows see the most keys, and go first. If its pages do not fit in L2, its KV heads go one by one.
  __device__ void describe(int number, const Sequence& sequence, int item, unsigned index, Work& work) const {
    constexpr int TILE_BYTES = C::KV_HEADS * 2 * C::KEYS * C::DIM * (C::FP8 ? 1 : 2);
    const unsigned splits = splits_of(sequence), split = index % splits, all = query_tiles(sequence);
    index /= splits;
    const bool cached = key_tiles(sequence) <= CACHED_BYTES / TILE_BYTES;
    const int kv_head = cached ? index % C::KV_HEADS : index / all, most = is_small ? FEW_TOKENS : TOKENS;
    const int skipped = (all - 1 - (cached ? index / C::KV_HEADS : index % all)) * most;
    const int tokens = min(sequence.count - skipped, most);
    const int prefix = sequence.length - sequence.count, position = prefix + skipped;  // negative for padding
    const int begin = max(position + 1 - p.window, 0), end = C::CAUSAL ? max(position + tokens, 0) : sequence.length;
    const int first_tile = begin / C::KEYS, tiles = ceil_div(end, C::KEYS) - first_tile;
    work = {tokens,
            number,
            kv_head,
            sequence.start + skipped,
            position,
            max(prefix + 1 - p.window, 0),
            sequence.length,
            begin,
            end,
            int(first_tile + tiles * split / splits),
            int(first_tile + tiles * (split + 1) / splits),
            int(split),
            int(splits),
            int(item - split)};
    if constexpr (C::FIXED) {
      unsigned used = splits > 1 ? fixed_splits(sequence) : FixedSplits<C>(begin, end).used();
      for (int i = 0; i < split; ++i) used &= used - 1;
      fix(work, max(__ffs(used) - 1, 0));
    }
  }
};

}  // namespace mirgemm
