"""A program goes through one sequence's rows in order."""

import triton
import triton.language as tl

from .blocks import NEVER, SCALE, WORDS, load_float, wait
from .draw import gumbel


@triton.jit
def select(
    sampled,
    logprobs,  # [row, 1 + count], as are the candidates. The first of a row is of no use here.
    candidates,
    count,
    policies,
    projected,
    projected_stride,
    predecessors,
    successors,
    rank,
    tokens,
    starts,
    BLOCK: tl.constexpr,
    CANDIDATES: tl.constexpr,
    FEATURES: tl.constexpr,
):
    wait()
    start, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    places, token = tl.arange(0, CANDIDATES), tl.load(tokens + start)
    for row in range(start + 1, end):
        ids = tl.load(candidates + row * (1 + count) + 1 + places, places < count, 0)
        scores = tl.load(logprobs + row * (1 + count) + 1 + places, places < count, NEVER)
        for base in range(0, rank, FEATURES):
            features = base + tl.arange(0, FEATURES)
            inside = features < rank
            context = tl.load(predecessors + token.to(tl.int64) * rank + features, inside, 0.0).to(tl.float32)
            context *= tl.load(projected + row * projected_stride + features, inside, 0.0).to(tl.float32)
            own = tl.load(successors + ids[:, None].to(tl.int64) * rank + features[None, :], inside[None, :], 0.0)
            scores += tl.sum(own.to(tl.float32) * context[None, :], 1)

        policy = policies + row * WORDS
        scale = load_float(policy + SCALE)
        if scale > 0:  # the two levels of `pick`: first a block of the vocabulary, then a token in it
            scores, blocks = (scores - tl.max(scores)) * scale, ids // BLOCK
            masses = tl.sum(tl.where(blocks[:, None] == blocks[None, :], tl.exp(scores)[None, :], 0.0), 1)
            best = tl.argmax(tl.log(masses) + gumbel(policy, 0, blocks), 0)
            block = tl.sum(tl.where(places == best, blocks, 0))
            scores = tl.where(blocks == block, scores + gumbel(policy, 1, ids % BLOCK), NEVER)
        token = tl.sum(tl.where(places == tl.argmax(scores, 0), ids, 0))
        tl.store(sampled + row, token)
