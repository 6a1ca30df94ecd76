"""Sorting tokens by expert with no atomics.

A pair is a token and one of its experts. Its place is the number of pairs that have a lower expert, or the same expert
and an earlier token. Pairs are compared within a chunk of tokens; of the other chunks, counts are enough.
"""

import triton
import triton.language as tl

from cutlass_plans.triton_fp8 import fp8_codes, fp8_scale

from .rows import chain

TAKEN = tl.constexpr(-(2**31))  # the key below every score's


@triton.jit
def rank_experts(
    weights,
    logits,
    scales,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALED: tl.constexpr,
):
    """For one token, in one warp: stores the weights, and returns each expert's rank, or -1 if it is not chosen."""
    experts = tl.arange(0, BLOCK)
    factors = tl.load(scales + experts, experts < EXPERTS) if SCALED else 1.0
    chain()
    scores = tl.load(logits + experts, experts < EXPERTS, -float("inf"))
    # A warp finds the largest integer in one instruction. A float's bits are in the float's order once a negative one's
    # sign and magnitude are in two's complement. A padding row of NaN must still choose TOP_K experts.
    bits = tl.where(scores > -3e38, scores, -3e38).to(tl.int32, bitcast=True)
    keys = tl.where(experts < EXPERTS, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), TAKEN)
    ranks = tl.full([BLOCK], -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = experts == tl.min(tl.where(keys == tl.max(keys), experts, BLOCK))
        ranks, keys = tl.where(is_best, rank, ranks), tl.where(is_best, TAKEN, keys)

    # The shares are summed as integers, which no order of summation changes: the weights are the same at any batch.
    terms = tl.exp(scores - tl.max(scores))
    shares = (tl.where(ranks >= 0, terms, 0.0) if RENORMALIZE else terms) * 2.0**40
    tl.store(weights + ranks, shares / tl.sum(shares.to(tl.int64)).to(tl.float32) * factors, ranks >= 0)
    return ranks


@triton.jit
def row_part(x, columns, WIDTH: tl.constexpr, FP8: tl.constexpr):
    """Some columns of the row at `x`, as they are or as FP8 codes, and the row's scale."""
    values, scale = tl.load(x + columns, columns < WIDTH, 0.0 if FP8 else None), 1.0
    if FP8:
        BLOCK: tl.constexpr = columns.shape[0]
        values = values.to(tl.float32)
        magnitudes = tl.abs(values)
        for start in tl.static_range(0, WIDTH if WIDTH > BLOCK else 0, BLOCK):  # the other programs' columns
            others = start + tl.arange(0, BLOCK)
            magnitudes = tl.maximum(magnitudes, tl.abs(tl.load(x + others, others < WIDTH, 0.0).to(tl.float32)))
        scale = fp8_scale(tl.max(magnitudes))
        values = fp8_codes(values, scale)
    return values, scale


@triton.jit
def route_one(
    out,
    out_scales,
    offsets,
    row_experts,
    places,
    weights,
    x,
    logits,
    scales,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALED: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    FP8: tl.constexpr,
):
    """All for a lone token. Its rows are alike, so the other programs copy them while the first one chooses."""
    if tl.program_id(0) > 0:
        chain()
        columns = (tl.program_id(0) - 1) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)
        row, scale = row_part(x, columns, WIDTH, FP8)
        for rank in tl.static_range(TOP_K):
            tl.store(out + rank * OUT_WIDTH + columns, row, columns < OUT_WIDTH)
            if FP8:
                tl.store(out_scales + rank, scale)
    else:
        ranks = rank_experts(weights, logits, scales, EXPERTS, BLOCK, TOP_K, RENORMALIZE, SCALED)
        experts, chosen = tl.arange(0, BLOCK), ranks >= 0
        starts = tl.cumsum(chosen.to(tl.int32)) - chosen
        tl.store(places + ranks, starts, chosen)
        tl.store(row_experts + starts, experts, chosen)
        tl.store(offsets + experts, starts, experts < EXPERTS)
        tl.store(offsets + EXPERTS, TOP_K)


@triton.jit
def choose(
    choices,  # [token, rank]: each pair's expert
    weights,
    logits,
    scales,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALED: tl.constexpr,
):
    token = tl.program_id(0)
    logits += token.to(tl.int64) * EXPERTS
    ranks = rank_experts(weights + token * TOP_K, logits, scales, EXPERTS, BLOCK, TOP_K, RENORMALIZE, SCALED)
    tl.store(choices + token * TOP_K + ranks, tl.arange(0, BLOCK), ranks >= 0)


@triton.jit
def pairs_before(choices, tokens, chunk, keys, CHUNK: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr):
    """How many of a chunk's pairs are below each key. A pair's key is expert * CHUNK + token % CHUNK."""
    pairs = tl.arange(0, CHUNK * RANKS)
    inside = pairs < tl.minimum(tokens - chunk * CHUNK, CHUNK) * TOP_K
    own = tl.load(choices + chunk * CHUNK * TOP_K + pairs, inside, 1 << 20) * CHUNK + pairs // TOP_K
    return tl.sum((own[None, :] < keys[:, None]).to(tl.int32), 1)


@triton.jit
def count_pairs(
    counts, choices, tokens, EXPERTS: tl.constexpr, CHUNK: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr
):
    """[expert, chunk], with one row more than there are experts: the chunk's pairs that have a lower expert."""
    chain()
    chunk, experts = tl.program_id(0), tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    lower = pairs_before(choices, tokens, chunk, experts * CHUNK, CHUNK, TOP_K, RANKS)
    tl.store(counts + experts * tl.num_programs(0) + chunk, lower, experts <= EXPERTS)


@triton.jit
def scan(earlier, offsets, counts, chunks, CHUNKS: tl.constexpr):
    """For one row of `counts`: the sum before each chunk, and after the last, which is the expert's offset."""
    chain()
    expert, total = tl.program_id(0), 0
    for first in range(0, chunks + 1, CHUNKS):
        columns = first + tl.arange(0, CHUNKS)
        values = tl.load(counts + expert * chunks + columns, columns < chunks, 0)
        tl.store(earlier + expert * (chunks + 1) + columns, total + tl.cumsum(values, 0) - values, columns <= chunks)
        total += tl.sum(values)
    tl.store(offsets + expert, total)


@triton.jit
def dispatch(
    out,
    out_scales,
    offsets,
    row_experts,
    places,
    x,
    choices,
    earlier,
    tokens,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
    TOP_K: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    FP8: tl.constexpr,
):
    """For one token: its places, and a copy of its row in each. With one chunk, further programs give the offsets."""
    chain()
    token, ranks = tl.program_id(0), tl.arange(0, RANKS)
    if token >= tokens:
        some = (token - tokens) * RANKS + ranks
        tl.store(offsets + some, pairs_before(choices, tokens, 0, some * CHUNK, CHUNK, TOP_K, RANKS), some <= EXPERTS)
        return

    columns = tl.program_id(1) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)
    row, scale = row_part(x + token.to(tl.int64) * WIDTH, columns, WIDTH, FP8)
    chunk, experts = token // CHUNK, tl.load(choices + token * TOP_K + ranks, ranks < TOP_K, 0)
    own = pairs_before(choices, tokens, chunk, experts * CHUNK + token % CHUNK, CHUNK, TOP_K, RANKS)
    if tokens > CHUNK:  # add the earlier chunks' pairs up to this expert, and the later chunks' below it
        stride = tl.cdiv(tokens, CHUNK) + 1
        sums = earlier + experts * stride + chunk
        own += tl.load(sums + stride) + tl.load(offsets + experts) - tl.load(sums + 1)
    tl.store(places + token * TOP_K + ranks, own, ranks < TOP_K)
    tl.store(row_experts + own, experts, ranks < TOP_K)
    inside = (ranks < TOP_K)[:, None] & (columns < OUT_WIDTH)[None, :]
    tl.store(out + own.to(tl.int64)[:, None] * OUT_WIDTH + columns[None, :], row[None, :], inside)
    if FP8:
        tl.store(out_scales + own, scale, ranks < TOP_K)


@triton.jit
def weighted_sum(y, places, weights, token, columns, TOP_K: tl.constexpr, WIDTH: tl.constexpr):
    total = tl.zeros(columns.shape, tl.float32)
    for rank in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + rank).to(tl.int64)
        values = tl.load(y + place * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        total += tl.load(weights + token * TOP_K + rank) * values
    return total


@triton.jit
def combine(hidden, y, places, weights, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    chain()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    residual = tl.load(hidden + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    total = weighted_sum(y, places, weights, token, columns, TOP_K, WIDTH)
    tl.store(hidden + token * WIDTH + columns, residual + total, columns < WIDTH)
