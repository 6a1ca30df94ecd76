"""Top-k, top-p and min-p. Each keeps the logits from some value up, so all three come to one cutoff a row."""

import math

import torch
from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from mirgemm.engine.kernels.blocks import SOURCE, tamed
from mirgemm.engine.kernels.policy import read_policies
from mirgemm.model.kernels.dispatch import with_reference

FIND_CUTOFF = TritonFunction.of(f"{SOURCE}.filters:find_cutoff", "*fp32 *fp32 *fp32 i64 i32 *i32", warps=16, LANES=4096)


def _definition(logits: Tensor, policies: Tensor) -> Tensor:
    out = logits.new_full((len(logits),), -math.inf)
    for row, policy in enumerate(read_policies(policies)):
        kept = tamed(logits[row])
        kept = kept[kept > -math.inf]
        if not policy["filters"] or not len(kept):
            continue
        if policy["top_k"]:
            kept = kept[kept >= kept.topk(min(int(policy["top_k"]), len(kept))).values[-1]]
        if policy["top_p"] < 1:
            kept = kept.sort(descending=True).values
            masses = ((kept.double() - kept[0]) * float(policy["scale"])).exp().cumsum(0)
            kept = kept[: 1 + int((masses < float(policy["top_p"]) * masses[-1]).sum())]
        out[row] = torch.maximum(kept.min(), kept.max() - float(policy["min_p_gap"]))
    return out


@with_reference(_definition)
def cutoffs(logits: Tensor, policies: Tensor) -> Tensor:
    """For each row, the least logit that may be drawn. Tokens that tie at a boundary are thus all kept."""
    rows, vocab_size = logits.shape
    out, scratch = logits.new_empty(rows), logits.new_empty(rows, vocab_size)
    FIND_CUTOFF.launch((rows,), out, scratch, logits, logits.stride(0), vocab_size, policies)
    return out
