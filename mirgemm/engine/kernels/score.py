"""Logprobs: of one given token a row, and of the row's likeliest."""

from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from mirgemm.engine.kernels.blocks import BLOCK, MOST_BLOCKS, SOURCE, summarize, tamed
from mirgemm.model.kernels.dispatch import with_reference

RANK = TritonFunction.of(
    f"{SOURCE}.score:rank", "*fp32 *fp32 i64 i32 *i32 *i32 *fp32 *i32 i64", BLOCK=BLOCK, BLOCKS=MOST_BLOCKS
)


def _reference(logits: Tensor, chosen: Tensor, counts: Tensor, logprobs: Tensor, tokens: Tensor) -> None:
    for row, count in enumerate(counts.tolist()):
        if count:
            values = tamed(logits[row])
            tokens[row, 0] = chosen[row]
            if count > 1:
                (best,) = (values >= values.topk(count - 1).values[-1]).nonzero(as_tuple=True)
                tokens[row, 1:count] = best[values[best].argsort(descending=True, stable=True)[: count - 1]]
            logprobs[row, :count] = values.double().log_softmax(0)[tokens[row, :count]]


@with_reference(_reference)
def score(logits: Tensor, chosen: Tensor, counts: Tensor, logprobs: Tensor, tokens: Tensor) -> None:
    """Fills the first `counts[row]` of `logprobs` and `tokens`: the chosen token, then the best, lower ids first."""
    rows, vocab_size = logits.shape
    summary = summarize(logits)
    RANK.launch(
        (rows,), summary, logits, logits.stride(0), vocab_size, chosen, counts, logprobs, tokens, tokens.shape[1]
    )
