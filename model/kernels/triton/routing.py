"""Sorting tokens by expert with no atomics: a token's place follows from how many before it chose the same expert."""

import triton
import triton.language as tl

from .rows import chain


@triton.jit
def choose(
    logits, first, tokens, TOKENS: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr
):
    """[token, expert]: 1 for a token's best expert, 2 for the next, 0 if not chosen. A tie goes to the lower index."""
    rows, experts = first + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK)[None, :]
    scores = tl.load(logits + rows * EXPERTS + experts, (rows < tokens) & (experts < EXPERTS), 0.0)
    scores = tl.where(scores > -3e38, scores, -3e38)  # a padding row of NaN must still choose TOP_K experts
    scores = tl.where(experts < EXPERTS, scores, -float("inf"))
    ranks = tl.zeros([TOKENS, BLOCK], tl.int32)
    for rank in tl.static_range(1, TOP_K + 1):
        is_best = experts == tl.argmax(scores, 1)[:, None]
        ranks, scores = tl.where(is_best, rank, ranks), tl.where(is_best, -float("inf"), scores)
    return tl.where(rows < tokens, ranks, 0)


@triton.jit
def count(
    choices,
    counts,
    logits,
    tokens,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
):
    """For a chunk of tokens: each expert's count, and for each token (rank << 8 | those before it in the chunk)."""
    chain()
    first, experts = tl.program_id(0) * TOKENS, tl.arange(0, BLOCK)
    ranks = choose(logits, first, tokens, TOKENS, EXPERTS, BLOCK, TOP_K)
    chosen = (ranks > 0).to(tl.int32)
    rows = first + tl.arange(0, TOKENS)[:, None]
    tl.store(choices + rows * BLOCK + experts[None, :], ranks << 8 | tl.cumsum(chosen, 0) - chosen, rows < tokens)
    tl.store(counts + tl.program_id(0) * BLOCK + experts, tl.sum(chosen, 0))


@triton.jit
def scan(earlier, counts, chunks, BLOCK: tl.constexpr, CHUNKS: tl.constexpr):
    """For one expert: the count before each chunk, and after the last."""
    chain()
    expert, total = tl.program_id(0), 0
    for first in range(0, chunks + 1, CHUNKS):
        rows = first + tl.arange(0, CHUNKS)
        values = tl.load(counts + rows * BLOCK + expert, rows < chunks, 0)
        tl.store(earlier + rows * BLOCK + expert, total + tl.cumsum(values, 0) - values, rows <= chunks)
        total += tl.sum(values)


@triton.jit
def dispatch(
    out,
    offsets,
    row_experts,
    places,
    weights,
    x,
    logits,
    choices,
    earlier,
    TOKENS: tl.constexpr,
    COUNTED: tl.constexpr,  # `count` and `scan` ran, on chunks of TOKENS; else there are at most TOKENS in all
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):
    """For one token: its experts' weights, and a copy of its row in each one's range."""
    chain()
    token, tokens = tl.program_id(0), tl.num_programs(0)
    experts, columns = tl.arange(0, BLOCK), tl.program_id(1) * WIDTH_BLOCK + tl.arange(0, WIDTH_BLOCK)
    row = tl.load(x + token.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    if COUNTED:
        choice = tl.load(choices + token * BLOCK + experts).to(tl.int32)
        ranks, before = choice >> 8, (choice & 255) + tl.load(earlier + token // TOKENS * BLOCK + experts)
        counts = tl.load(earlier + tl.cdiv(tokens, TOKENS) * BLOCK + experts)
    else:
        # Every program repeats all tokens' choices, which is quicker than two more launches. One sum over the
        # tokens gives three numbers for each expert, 10 bits each: | this token's rank | chosen before it | chosen |
        all_ranks = choose(logits, 0, tokens, TOKENS, EXPERTS, BLOCK, TOP_K)
        rows = tl.arange(0, TOKENS)[:, None]
        fields = 1 + tl.where(rows < token, 1 << 10, tl.where(rows == token, all_ranks << 20, 0))
        sums = tl.sum(tl.where(all_ranks > 0, fields, 0), 0)
        ranks, before, counts = sums >> 20, sums >> 10 & 1023, sums & 1023
    starts = tl.cumsum(counts, 0) - counts

    # The shares are summed as integers, which no order of summation changes: the weights are the same at any batch.
    terms = tl.exp(scores - tl.max(scores))
    shares = (tl.where(ranks > 0, terms, 0.0) if RENORMALIZE else terms) * 2.0**40
    total = tl.sum(shares.to(tl.int64)).to(tl.float32)
    chosen = (ranks > 0) & (tl.program_id(1) == 0)
    tl.store(weights + token * TOP_K + ranks - 1, shares / total, chosen)
    tl.store(places + token * TOP_K + ranks - 1, starts + before, chosen)
    tl.store(row_experts + starts + before, experts, chosen)
    tl.store(offsets + experts + 1, starts + counts, (experts < EXPERTS) & (token == 0))
    tl.store(offsets, 0, token == 0)
    for rank in tl.static_range(1, TOP_K + 1):
        place = tl.sum(tl.where(ranks == rank, starts + before, 0))
        tl.store(out + place.to(tl.int64) * WIDTH + columns, row, columns < WIDTH)


@triton.jit
def weighted_sum(
    y, places, weights, token, columns, TOP_K: tl.constexpr, WIDTH: tl.constexpr, experts=None, scales=None
):
    """If they are given, each row's expert has a scale of its own."""
    total = tl.zeros(columns.shape, tl.float32)
    for rank in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + rank).to(tl.int64)
        values = tl.load(y + place * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        weight = tl.load(weights + token * TOP_K + rank)
        if scales is not None:
            weight *= tl.load(scales + tl.load(experts + place))
        total += weight * values
    return total


@triton.jit
def combine(hidden, y, places, weights, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    chain()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    residual = tl.load(hidden + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    total = weighted_sum(y, places, weights, token, columns, TOP_K, WIDTH)
    tl.store(hidden + token * WIDTH + columns, residual + total, columns < WIDTH)
