"""Kernels that change only the rows that they are told of."""

import triton
import triton.language as tl

from .blocks import NEVER, wait


@triton.jit
def bias(logits, stride, entries, count, BLOCK: tl.constexpr):
    wait()
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    entry, inside = entries + 3 * indices, indices < count
    places = logits + tl.load(entry, inside, 0) * stride + tl.load(entry + 1, inside, 0)
    tl.store(places, tl.load(places, inside, 0.0) + tl.load(entry + 2, inside, 0).to(tl.float32, bitcast=True), inside)


@triton.jit
def mask(logits, stride, vocab_size, rows, masks, mask_stride, BLOCK: tl.constexpr):
    wait()
    index, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + index * mask_stride + tokens // 32, tokens < vocab_size, -1)
    tl.store(logits + tl.load(rows + index) * stride + tokens, NEVER, (words >> tokens % 32) & 1 == 0)


@triton.jit
def penalize(logits, stride, inputs, spans, penalties, histories, history_stride, BLOCK: tl.constexpr):
    """One more block, after those of the history, has the drafts that are new. Thus a token is changed only once."""
    wait()
    span, penalty = spans + 4 * tl.program_id(0), penalties + 3 * tl.program_id(0)
    row, end, drafts = logits + tl.load(span) * stride, tl.load(span + 2), tl.load(span + 3)
    repetition, presence, frequency = tl.load(penalty), tl.load(penalty + 1), tl.load(penalty + 2)
    inputs += tl.load(span) + 1 - drafts
    lanes = tl.arange(0, BLOCK)
    is_new = lanes < drafts
    for start in range(tl.load(span + 1), end + tl.where(drafts > 0, BLOCK, 0), BLOCK):
        places = start + lanes
        inside = places < end
        tokens, counts = tl.load(histories + places, inside, 0), tl.load(histories + history_stride + places, inside, 0)
        if start >= end:
            tokens, inside = tl.load(inputs + lanes, is_new, 0), is_new
        for depth in range(drafts):
            same = inside & (tokens == tl.load(inputs + depth))
            counts += same.to(tl.int32)
            # A draft is not new if the history has it, or an earlier draft.
            elsewhere = tl.max((same & ((start < end) | (lanes < depth))).to(tl.int32))
            is_new &= (lanes != depth) | (elsewhere == 0)
        if start >= end:
            inside = is_new
        values = tl.load(row + tokens, inside, 0.0)
        values = tl.where(values > 0, values / repetition, values * repetition)
        tl.store(row + tokens, values - tl.where(counts > 0, presence, 0.0) - frequency * counts.to(tl.float32), inside)
