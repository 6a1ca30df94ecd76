"""Changes to some rows' logits before the draw: biases, a grammar's mask, and the penalties."""

import math
from collections import Counter

import torch
from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from cutlass_plans.weights import ceil_div
from mirgemm.engine.kernels.blocks import BLOCK, SOURCE
from mirgemm.model.kernels.dispatch import with_reference

_BIASES = 256  # of one program
BIAS = TritonFunction.of(f"{SOURCE}.edits:bias", "*fp32 i64 *i32 i32", BLOCK=_BIASES)
MASK = TritonFunction.of(f"{SOURCE}.edits:mask", "*fp32 i64 i32 *i32 *i32 i64", BLOCK=BLOCK)
PENALIZE = TritonFunction.of(f"{SOURCE}.edits:penalize", "*fp32 i64 *i32 *i32 *fp32 *i32 i64", warps=8, BLOCK=1024)


def _bias_reference(logits: Tensor, entries: Tensor) -> None:
    logits[entries[:, 0], entries[:, 1]] += entries.view(torch.float32)[:, 2]


@with_reference(_bias_reference)
def bias(logits: Tensor, entries: Tensor) -> None:
    """Each of the int32 `entries` is a row, a token, and the bits of a float32 to add there. No place comes twice."""
    BIAS.launch((ceil_div(len(entries), _BIASES),), logits, logits.stride(0), entries, len(entries))


def _mask_reference(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    for row, words in zip(rows.tolist(), masks, strict=True):
        logits[row].masked_fill_(words[tokens // 32] >> tokens % 32 & 1 == 0, -math.inf)


@with_reference(_mask_reference)
def mask(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """In `rows[i]`, rules out token t unless bit t % 32 of `masks[i, t // 32]` is set."""
    vocab_size = logits.shape[1]
    grid = len(rows), ceil_div(vocab_size, BLOCK)
    MASK.launch(grid, logits, logits.stride(0), vocab_size, rows, masks, masks.stride(0))


def _penalize_reference(logits: Tensor, inputs: Tensor, spans: Tensor, penalties: Tensor, histories: Tensor) -> None:
    for (row, start, end, drafts), (repetition, presence, frequency) in zip(spans.tolist(), penalties, strict=True):
        seen = Counter(dict(histories[:, start:end].T.tolist()))
        seen.update(inputs[row + 1 - drafts : row + 1].tolist())
        tokens, counts = histories.new_tensor([list(seen), list(seen.values())])
        values = logits[row, tokens]
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits[row, tokens] = values - presence * (counts > 0) - frequency * counts


@with_reference(_penalize_reference)
def penalize(logits: Tensor, inputs: Tensor, spans: Tensor, penalties: Tensor, histories: Tensor) -> None:
    """`spans[i]` is a row, its start and end in `histories`, and its drafts, which count as generated too.

    A history has distinct tokens, and how often each was generated. The drafts are so many of `inputs`, up to the
    row's own. `penalties[i]` has the row's repetition, presence and frequency penalties.
    """
    PENALIZE.launch((len(spans),), logits, logits.stride(0), inputs, spans, penalties, histories, histories.stride(0))
