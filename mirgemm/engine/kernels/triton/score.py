"""A program scores one row. It finds the likeliest tokens one by one, each in the block with the largest logit left."""

import triton
import triton.language as tl

from .blocks import NEVER, load_block, load_summary, tame, wait


@triton.jit
def rank(
    summary,
    logits,
    stride,
    vocab_size,
    chosen,
    counts,
    logprobs,
    tokens,
    width,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    wait()
    row = tl.program_id(0)
    logits, logprobs, tokens = logits + row * stride, logprobs + row * width, tokens + row * width
    count = tl.load(counts + row)
    if count > 0:
        peaks, sums = load_summary(summary, row, vocab_size, BLOCK, BLOCKS)
        top = tl.max(peaks)
        log_total = tl.log(tl.sum(sums * tl.exp(peaks - top)))
        token = tl.load(chosen + row)
        tl.store(tokens, token)
        tl.store(logprobs, tame(tl.load(logits + token)) - top - log_total)
        last = tl.full([], float("inf"), tl.float32)
        for place in range(1, count):
            best, block = tl.max(peaks, 0, return_indices=True)
            values, ids = load_block(logits, block, vocab_size, NEVER, BLOCK), block * BLOCK + tl.arange(0, BLOCK)
            taken = tl.where(best < last, -1, token)  # of tokens that tie, those up to this one are listed already
            token = tl.min(tl.where((values == best) & (ids > taken), ids, vocab_size - 1))
            last = best
            tl.store(tokens + place, token)
            tl.store(logprobs + place, best - top - log_total)
            left = (values < best) | ((values == best) & (ids > token))
            peaks = tl.where(tl.arange(0, BLOCKS) == block, tl.max(tl.where(left, values, NEVER)), peaks)
