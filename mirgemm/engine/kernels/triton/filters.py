"""A program finds one row's cutoff without sorting: it halves a range of values, and drops the logits outside it."""

import triton
import triton.language as tl

from .blocks import FILTERS, LARGEST, MIN_P_GAP, NEVER, SCALE, TOP_K, TOP_P, WORDS, load_float, tame, wait


@triton.jit
def select(row, scratch, vocab_size, low, top, scale, count, share, LANES: tl.constexpr):
    """The largest logit at which the weights, summed from the top down, reach `count` and `share` of their total.

    Logits below `low` take no part, and one weighs exp((logit - top) * scale). Lane i has the tokens i, i + LANES
    and so on. It packs those still in the range into its own column of `scratch`, so it needs no other lane's count.
    """
    lanes = tl.arange(0, LANES)
    held = (vocab_size - lanes + LANES - 1) // LANES
    source, high = row, top
    passed, target = tl.full([], 0.0, tl.float32), tl.full([], -1.0, tl.float32)  # `passed` is the weight above `high`
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        kept = tl.zeros([LANES], tl.int32)
        upper, total = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
        least_upper, most_lower = tl.full([LANES], LARGEST, tl.float32), tl.full([LANES], NEVER, tl.float32)
        ahead = tl.load(source + lanes, held > 0, NEVER)
        for depth in range(1, tl.max(held) + 1):
            values = tame(ahead)
            ahead = tl.load(source + depth * LANES + lanes, held > depth, NEVER)
            inside = (values >= low) & (values <= high)
            tl.store(scratch + kept * LANES + lanes, values, inside)
            kept += inside.to(tl.int32)
            weights = tl.where(inside, tl.exp((values - top) * scale), 0.0)
            total += weights
            upper += tl.where(values >= pivot, weights, 0.0)
            least_upper = tl.minimum(least_upper, tl.where(values >= pivot, values, LARGEST))
            most_lower = tl.maximum(most_lower, tl.where(values < pivot, values, NEVER))
        tl.debug_barrier()
        source, held = scratch, kept
        if target < 0:
            target = count + share * tl.sum(total)
        reached = passed + tl.sum(upper)
        if reached >= target:
            low = tl.min(least_upper)
        else:
            passed = reached
            high = tl.max(most_lower)
    return low


@triton.jit
def find_cutoff(cutoffs, scratch, logits, stride, vocab_size, policies, LANES: tl.constexpr):
    wait()
    index = tl.program_id(0).to(tl.int64)
    policy, row = policies + index * WORDS, logits + index * stride
    scratch += index * vocab_size
    cutoff = tl.full([], NEVER, tl.float32)
    if tl.load(policy + FILTERS) != 0:
        least, most = tl.full([2 * LANES], LARGEST, tl.float32), tl.full([2 * LANES], NEVER, tl.float32)
        for start in range(0, vocab_size, 2 * LANES):
            tokens = start + tl.arange(0, 2 * LANES)
            values = tame(tl.load(row + tokens, tokens < vocab_size, NEVER))
            least, most = tl.minimum(least, tl.where(values > NEVER, values, LARGEST)), tl.maximum(most, values)
        low, top = tl.min(least), tl.max(most)
        top_k, top_p = tl.load(policy + TOP_K), load_float(policy + TOP_P)
        if top_k > 0:
            low = select(row, scratch, vocab_size, low, top, 0.0, top_k.to(tl.float32), 0.0, LANES)
        if top_p < 1:
            low = select(row, scratch, vocab_size, low, top, load_float(policy + SCALE), 0.0, top_p, LANES)
        if top > NEVER:
            cutoff = tl.maximum(low, top - load_float(policy + MIN_P_GAP))
    tl.store(cutoffs + index, cutoff)
