// The KV splits of `deterministic=True`, which depend on positions alone. Tiles of keys are dealt to the splits in
// runs:
//
//     keys      0 ... 255    256 ... 511   ...   1792 ... 2047   2048 ... 2303   ...
//     split         0            1                     7               0
//
// Each split is summed from nothing, and the splits are merged in order. A tile or a split that a row cannot see
// changes none of its bits.
#pragma once

namespace mirgemm {

// The tiles from `first` to `end`, by split.
template <class C>
struct FixedSplits {
  static constexpr unsigned RUN = C::RUN_KEYS / C::KEYS, SPLITS = C::SPLITS;

  unsigned first, end;

  // The tiles of these keys.
  __device__ FixedSplits(unsigned begin_key, unsigned end_key)
      : first(begin_key / C::KEYS), end((end_key + C::KEYS - 1) / C::KEYS) {}

  __device__ static int split_of(unsigned tile) { return tile / RUN % SPLITS; }

  // The split's next tile, which may be beyond the end.
  __device__ static int after(unsigned tile) { return tile + 1 + ((tile + 1) % RUN ? 0 : (SPLITS - 1) * RUN); }

  // Likewise.
  __device__ int first_of(unsigned split) const {
    return max(first, (first / RUN + (split - first / RUN) % SPLITS) * RUN);
  }

  // A split's tiles are its steps 0, 1 and so on.
  __device__ static int tile_at(unsigned step, int split) { return (step / RUN * SPLITS + split) * RUN + step % RUN; }
  __device__ static int steps_before(unsigned tile, int split) {
    return tile / (SPLITS * RUN) * RUN + min(max(int(tile % (SPLITS * RUN) - split * RUN), 0), RUN);
  }

  // A bit for each split that has a tile.
  __device__ unsigned used() const {
    if (first >= end) return 0;
    const unsigned from_first = ((1 << min((end - 1) / RUN - first / RUN + 1, SPLITS)) - 1) << split_of(first);
    return (from_first | from_first >> SPLITS) % (1 << SPLITS);
  }
};

}  // namespace mirgemm
