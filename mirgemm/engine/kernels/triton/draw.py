"""A program picks one row's block, and then its token."""

import triton
import triton.language as tl

from .blocks import NEVER, POSITION, SCALE, WORDS, load_block, load_float, load_summary, wait


@triton.jit
def gumbel(policy, level: tl.constexpr, candidates):
    low, high = tl.load(policy).to(tl.uint32, bitcast=True), tl.load(policy + 1).to(tl.uint32, bitcast=True)
    zeros = tl.zeros_like(candidates)
    seed = high.to(tl.uint64) << 32 | low.to(tl.uint64)
    bits, _, _, _ = tl.philox(seed, candidates, zeros + tl.load(policy + POSITION), zeros + level, zeros)
    # 23 bits and a half are exact in float32, and strictly between 0 and 1.
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / 8388608.0))


@triton.jit
def pick(
    sampled,
    tokens,
    summary,
    logits,
    stride,
    vocab_size,
    policies,
    cutoffs,
    has_cutoffs,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    wait()
    row = tl.program_id(0)
    policy = policies + row * WORDS
    scale, cutoff = load_float(policy + SCALE), tl.load(cutoffs + row, has_cutoffs != 0, NEVER)
    scores, sums = load_summary(summary, row, vocab_size, BLOCK, BLOCKS)
    top = tl.max(scores)
    token = tl.full([], -1, tl.int32)
    if top > NEVER:
        if scale > 0:
            scores = (scores - top) * scale + tl.log(sums) + gumbel(policy, 0, tl.arange(0, BLOCKS))
        block = tl.argmax(scores, 0)
        values = load_block(logits + row * stride, block, vocab_size, cutoff, BLOCK)
        if scale > 0:
            values = (values - top) * scale + gumbel(policy, 1, tl.arange(0, BLOCK))
        token = block * BLOCK + tl.argmax(values, 0)
    tl.store(tokens + row, token)
    tl.store(sampled + row, tl.maximum(token, 0))
