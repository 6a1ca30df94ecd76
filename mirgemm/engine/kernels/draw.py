"""Draws each row's token by the Gumbel-max trick, first among blocks of the vocabulary and then within one.

Two levels give the same distribution as one, from a hundredth of the random numbers. Each number is a function of
the seed, the position and the candidate, so a small change of the logits seldom changes the token.
"""

import math

import numpy as np
import torch
from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from mirgemm.engine.kernels.blocks import BLOCK, MOST_BLOCKS, SOURCE, summarize, tamed
from mirgemm.engine.kernels.policy import read_policies
from mirgemm.model.kernels.dispatch import with_reference

NO_TOKEN = -1

PICK = TritonFunction.of(
    f"{SOURCE}.draw:pick", "*i32 *i32 *fp32 *fp32 i64 i32 *i32 *fp32 i32", warps=8, BLOCK=BLOCK, BLOCKS=MOST_BLOCKS
)


def gumbel(seed: int, position: int, level: int, count: int) -> Tensor:
    """From Philox 4x32-10, with the counter (candidate, position, level, 0)."""
    low = 0xFFFFFFFF
    a, b, c, d = np.array(np.broadcast_arrays(np.arange(count), position, level, 0), np.uint64)
    for round_ in range(10):
        keys = (seed + round_ * 0x9E3779B9) & low, ((seed >> 32) + round_ * 0xBB67AE85) & low
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ keys[0], second & low, (first >> 32) ^ d ^ keys[1], first & low
    return torch.from_numpy(-np.log(-np.log(((a >> 9) + 0.5) / 2**23)))


def _draw_row(logits: Tensor, seed: int, position: int, scale: float) -> int:
    if logits.max() == -math.inf:
        return NO_TOKEN
    if not scale:
        return int(logits.argmax())
    scaled = (logits.double() - logits.max()) * scale
    blocks = torch.nn.functional.pad(scaled, (0, -len(scaled) % BLOCK), value=-math.inf).view(-1, BLOCK)
    block = int((blocks.logsumexp(1) + gumbel(seed, position, 0, len(blocks))).argmax())
    return block * BLOCK + int((blocks[block] + gumbel(seed, position, 1, BLOCK)).argmax())


def _reference(logits: Tensor, policies: Tensor, cutoffs: Tensor | None, sampled: Tensor, tokens: Tensor) -> None:
    for row, policy in enumerate(read_policies(policies)):
        kept = tamed(logits[row].cpu())
        if cutoffs is not None:
            kept[kept < cutoffs[row].item()] = -math.inf
        tokens[row] = token = _draw_row(kept, int(policy["seed"]), int(policy["position"]), float(policy["scale"]))
        sampled[row] = max(token, 0)


@with_reference(_reference)
def draw(logits: Tensor, policies: Tensor, cutoffs: Tensor | None, sampled: Tensor, tokens: Tensor) -> None:
    """Writes `tokens` for the host, and `sampled` for the next step, which gets token 0 in place of NO_TOKEN.

    Logits below their row's cutoff are left out. A greedy row takes the lowest of tied tokens.
    """
    rows, vocab_size = logits.shape
    summary = summarize(logits, policies, cutoffs)
    PICK.launch(
        (rows,), sampled, tokens, summary, logits, logits.stride(0), vocab_size, policies, cutoffs, cutoffs is not None
    )
