"""A program takes one sequence, whose row r has the draw that the draft in row r + 1 must equal."""

import triton
import triton.language as tl

from .blocks import wait


@triton.jit
def accept(kept, counts, tokens, sampled, starts, forced, ROWS: tl.constexpr):
    wait()
    sequence, depths = tl.program_id(0), tl.arange(0, ROWS)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    has_draft = start + depths + 1 < end
    right = tl.load(tokens + start + depths + 1, has_draft, 0) == tl.load(sampled + start + depths, has_draft, 0)
    right = tl.where(forced != 0, depths + 1 < forced, right)
    count = tl.min(tl.where(has_draft & right, ROWS, depths))
    tl.store(kept + start, count)
    tl.store(counts + sequence, count)
