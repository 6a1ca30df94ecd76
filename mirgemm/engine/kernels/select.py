"""DFlash2's choice of a block's drafts: each among its row's likeliest tokens, in view of the draft before it."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from mirgemm.engine.kernels.blocks import BLOCK, SOURCE
from mirgemm.engine.kernels.draw import draw
from mirgemm.engine.kernels.score import score
from mirgemm.model.drafters.dflash import MOST_CANDIDATES, Selector
from mirgemm.model.kernels.dispatch import with_reference

SELECT = TritonFunction.of(
    f"{SOURCE}.select:select",
    "*i32 *fp32 *i32 i32 *i32 *bf16 i64 *bf16 *bf16 i32 *i32 *i32",
    BLOCK=BLOCK,
    CANDIDATES=MOST_CANDIDATES,
    FEATURES=256,
)


def _reference(
    logits: Tensor,
    policies: Tensor,
    projected: Tensor,
    selector: Selector,
    tokens: Tensor,
    starts: Tensor,
    sampled: Tensor,
) -> None:
    rank = selector.successors.shape[1]
    for start, end in pairwise(starts.tolist()):
        before = tokens[start]
        for row in range(start + 1, end):
            values, candidates = logits[row].topk(selector.candidates)
            context = selector.predecessors[before].float() * projected[row, :rank].float()
            scores = torch.full_like(logits[row], -math.inf)
            scores[candidates] = values + selector.successors[candidates].float() @ context
            draw.reference(scores[None], policies[row : row + 1], None, sampled[row:], torch.empty_like(sampled))
            before = sampled[row]


@with_reference(_reference)
def select(
    logits: Tensor,
    policies: Tensor,
    projected: Tensor,
    selector: Selector,
    tokens: Tensor,
    starts: Tensor,
    sampled: Tensor,
) -> None:
    """Writes `sampled`, as `draw` does, for all rows but each sequence's first, whose token is given."""
    rows, count = len(logits), selector.candidates
    logprobs, candidates = logits.new_empty(rows, 1 + count), tokens.new_empty(rows, 1 + count)
    # Logprobs serve as logits: a row's differ from them by a constant.
    score(logits, tokens, tokens.new_full((rows,), 1 + count), logprobs, candidates)
    SELECT.launch(
        (len(starts) - 1,),
        *(sampled, logprobs, candidates, count, policies, projected, projected.stride(0)),
        *(selector.predecessors, selector.successors, selector.successors.shape[1], tokens, starts),
    )
