"""Attention over pages, for any batch, head size and target.

A partial softmax is (peak, total, values): the largest score, the sum of 2^(score - peak), and the values weighted by
those terms. With SPLITS > 1, key tiles are dealt to KV splits in runs, by their position alone. Each split is summed
from nothing, and the splits are merged in order. A tile or a split that a row cannot see changes none of its bits. So a
row's result is the same beside any other rows, and whether one program takes all its splits or each has its own.
"""

import triton
import triton.language as tl

from .rows import chain

NO_PEAK = tl.constexpr(-1e30)  # finite, so that two of them subtract to 0


@triton.jit
def merged(peak, total, values, other_peak, other_total, other_values):
    """The multiply-adds are spelled out, so that every binary rounds them alike."""
    new_peak = tl.maximum(peak, other_peak)
    weight, other_weight = tl.exp2(peak - new_peak), tl.exp2(other_peak - new_peak)
    total = tl.fma(total, weight, other_total * other_weight)
    return new_peak, total, tl.fma(values, weight[:, None], other_values * other_weight[:, None])


@triton.jit
def finished(peak, total, values, sinks):
    """The sink joins the denominator here, and so only once."""
    total += tl.exp2(sinks - peak)
    return values * tl.where(total > 0, 1.0 / total, 0.0)[:, None]


@triton.jit
def find_sequence(starts, sequences, block, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """Sequence s has the blocks from starts[s] * GROUP // QUERIES + s on: enough, with no sum over those before it."""
    sequence = -1
    for base in range(0, sequences, 256):
        candidates = base + tl.arange(0, 256)
        first_blocks = tl.load(starts + candidates, candidates < sequences, 0) * GROUP // QUERIES + candidates
        sequence += tl.sum(((candidates < sequences) & (first_blocks <= block)).to(tl.int32))
    return tl.maximum(sequence, 0)  # the first sequence need not start at row 0


@triton.jit
def tiles_before(tile, split, SPLITS: tl.constexpr, RUN: tl.constexpr):
    """How many of the tiles before `tile` belong to `split`."""
    return tile // (SPLITS * RUN) * RUN + tl.minimum(tl.maximum(tile % (SPLITS * RUN) - split * RUN, 0), RUN)


@triton.jit
def attend(
    out,
    partials,  # [row, head, split, DIM + 4]: values, peak, total. Written instead of `out` if the splits are apart.
    q,
    pages,
    table,
    table_stride,
    starts,
    lengths,
    sequences,
    kv_scales,
    sinks,
    scale,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads to a KV head
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    VALUES: tl.constexpr,  # the features of the result that one program computes
    QUERIES: tl.constexpr,  # (token, head of the group) pairs to a program
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    RUN: tl.constexpr,
    PAGE: tl.constexpr,
    CAUSAL: tl.constexpr,
):
    kv_head = tl.program_id(0) % KV_HEADS
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # a sequence's longest rows go first
    sequence = find_sequence(starts, sequences, block, GROUP, QUERIES)
    start = tl.load(starts + sequence)
    count, length = tl.load(starts + sequence + 1) - start, tl.load(lengths + sequence)
    first_query = (block - start * GROUP // QUERIES - sequence) * QUERIES
    FP8: tl.constexpr = pages.dtype.element_ty == tl.float8e4nv  # every E4M3 is a BF16, and is multiplied as one
    if FP8:
        scale *= tl.load(kv_scales + 2 * kv_head)
    chain()
    if (first_query < 0) | (first_query >= count * GROUP):
        return

    queries = first_query + tl.arange(0, QUERIES)
    real = queries < count * GROUP
    positions = length - count + queries // GROUP
    heads = kv_head * GROUP + queries % GROUP
    vectors = (start + queries // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    features = tl.arange(0, DIM_BLOCK)[None, :]
    value_features = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    q_tile = tl.load(q + vectors[:, None] * DIM + features, real[:, None] & (features < DIM), 0.0)

    first_position = length - count + first_query // GROUP
    begin = tl.maximum(first_position + 1 - window, 0)
    end = tl.minimum(length - count + (first_query + QUERIES - 1) // GROUP + 1, length) if CAUSAL else length
    table += sequence * table_stride
    pages += kv_head * 2 * PAGE * DIM
    apart = tl.num_programs(1) > 1  # each split has a program of its own

    all_peak = tl.full([QUERIES], NO_PEAK, tl.float32)
    all_total = tl.zeros([QUERIES], tl.float32)
    all_values = tl.zeros([QUERIES, VALUES], tl.float32)
    first_split, end_split = 0, 1
    if SPLITS > 1:
        first_split = tl.program_id(1)
        end_split = tl.where(apart, first_split + 1, SPLITS)
    for split in range(first_split, end_split):
        first_step = tiles_before(begin // KEYS, split, SPLITS, RUN)
        end_step = tiles_before(tl.cdiv(end, KEYS), split, SPLITS, RUN)
        if first_step < end_step:
            peak = tl.full([QUERIES], NO_PEAK, tl.float32)
            total = tl.zeros([QUERIES], tl.float32)
            values = tl.zeros([QUERIES, VALUES], tl.float32)
            for step in range(first_step, end_step):
                first_key = ((step // RUN * SPLITS + split) * RUN + step % RUN) * KEYS
                keys = first_key + tl.arange(0, KEYS)
                stored = (keys >= begin) & (keys < end)  # any other slot may hold NaN
                page = tl.load(table + keys // PAGE, stored, 0).to(tl.int64)
                slots = pages + (page * (KV_HEADS * 2 * PAGE) + keys % PAGE)[:, None] * DIM
                k_tile = tl.load(slots + features, stored[:, None] & (features < DIM), 0.0)
                v_tile = tl.load(slots + PAGE * DIM + value_features, stored[:, None] & (value_features < DIM), 0.0)
                scores = tl.dot(q_tile, tl.trans(k_tile.to(tl.bfloat16)))
                if (first_key + KEYS - 1 > first_position) | (first_key < end - window):
                    behind = positions[:, None] - keys[None, :]
                    seen = behind >= 0 if CAUSAL else keys[None, :] < length
                    scores = tl.where(seen & (behind < window), scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
                terms = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
                decay = tl.exp2(peak - new_peak)
                peak, total = new_peak, tl.fma(total, decay, tl.sum(terms, 1))
                values = tl.dot(terms.to(tl.bfloat16), v_tile.to(tl.bfloat16), values * decay[:, None])
            if FP8:
                values *= tl.load(kv_scales + 2 * kv_head + 1)
            if SPLITS > 1:
                all_peak, all_total, all_values = merged(all_peak, all_total, all_values, peak, total, values)
            else:
                all_peak, all_total, all_values = peak, total, values

    inside = real[:, None] & (value_features < DIM)
    if SPLITS > 1 and apart:
        partial = partials + (vectors * SPLITS + first_split) * (DIM + 4)
        tl.store(partial[:, None] + value_features, all_values, inside & (all_total[:, None] != 0))
        tl.store(partial + DIM, all_peak, real)
        tl.store(partial + DIM + 1, all_total, real)
    else:
        result = finished(all_peak, all_total, all_values, tl.load(sinks + heads))
        tl.store(out + vectors[:, None] * DIM + value_features, result, inside)


@triton.jit
def merge_splits(
    out, partials, sinks, HEADS: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SPLITS: tl.constexpr
):
    vector = tl.program_id(0) + tl.arange(0, 1)
    sink = tl.load(sinks + vector % HEADS)
    chain()
    features = tl.arange(0, DIM_BLOCK)[None, :]
    peak, total = tl.full([1], NO_PEAK, tl.float32), tl.zeros([1], tl.float32)
    values = tl.zeros([1, DIM_BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        partial = partials + (vector * SPLITS + split) * (DIM + 4)
        split_peak, split_total = tl.load(partial + DIM), tl.load(partial + DIM + 1)
        split_values = tl.load(partial[:, None] + features, features < DIM)
        split_values = tl.where(split_total[:, None] != 0, split_values, 0.0)  # an empty split's were never written
        peak, total, values = merged(peak, total, values, split_peak, split_total, split_values)
    tl.store(out + vector[:, None] * DIM + features, finished(peak, total, values, sink), features < DIM)
