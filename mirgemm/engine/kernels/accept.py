"""Counts the drafts that each sequence of a round keeps: those before the first that differs from its draw."""

from itertools import pairwise

from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from mirgemm.engine.kernels.blocks import SOURCE
from mirgemm.model.kernels.dispatch import with_reference
from mirgemm.speculative_config import MOST_DRAFTS

ACCEPT = TritonFunction.of(f"{SOURCE}.accept:accept", "*i32 *i32 *i32 *i32 *i32 i32", warps=1, ROWS=MOST_DRAFTS + 1)


def _reference(kept: Tensor, counts: Tensor, tokens: Tensor, sampled: Tensor, starts: Tensor, forced: int) -> None:
    for sequence, (start, end) in enumerate(pairwise(starts.tolist())):
        right = tokens[start + 1 : end] == sampled[start : end - 1]
        kept[start] = counts[sequence] = min(forced - 1, len(right)) if forced else int(right.cumprod(0).sum())


@with_reference(_reference)
def accept(kept: Tensor, counts: Tensor, tokens: Tensor, sampled: Tensor, starts: Tensor, forced: int) -> None:
    """Writes `counts` for the host, by sequence, and `kept` for later kernels, by the sequence's first row.

    `forced`, unless it is 0, is the number of tokens that a sequence gets, right or not.
    """
    ACCEPT.launch((len(starts) - 1,), kept, counts, tokens, sampled, starts, forced)
