"""The first half of drawing and of scoring: a row's logits summed up in blocks, by all of the GPU at once."""

import math

import torch
from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from cutlass_plans.weights import ceil_div

SOURCE = "mirgemm.engine.kernels.triton"
BLOCK = 2048
MOST_BLOCKS = 512
LARGEST_LOGIT = 1e30

SUMMARIZE = TritonFunction.of(f"{SOURCE}.blocks:summarize", "*fp32 *fp32 i64 i32 *i32 *fp32 i32 i32", BLOCK=BLOCK)


def tamed(logits: Tensor) -> Tensor:
    """Logits as every kernel reads them: NaN rules a token out, and no difference of two others overflows."""
    return logits.clamp(-LARGEST_LOGIT, LARGEST_LOGIT).where(logits > -math.inf, -math.inf)


def summarize(logits: Tensor, policies: Tensor | None = None, cutoffs: Tensor | None = None) -> Tensor:
    """[rows, blocks, 2]: a block's largest logit, and the sum of exp((logit - largest) / temperature) over it."""
    rows, vocab_size = logits.shape
    blocks = ceil_div(vocab_size, BLOCK)
    summary = torch.empty(rows, blocks, 2, dtype=torch.float32, device=logits.device)
    given = int(policies is not None), int(cutoffs is not None)
    SUMMARIZE.launch((rows, blocks), summary, logits, logits.stride(0), vocab_size, policies, cutoffs, *given)
    return summary
