"""What drafters need beside a decoder's kernels: a copy of rows, and DFlash2's convolution."""

import torch
from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from cutlass_plans.weights import ceil_div
from mirgemm.model.kernels.dispatch import with_reference

_SOURCE = "mirgemm.model.kernels.triton.drafting"
_BLOCK = 1024

COPY_ROWS = TritonFunction.of(f"{_SOURCE}:copy_rows", "*bf16 i64 *bf16 i64 *i32 i32 i32", BLOCK=_BLOCK)
CONVOLVE_BLOCK = TritonFunction.of(
    f"{_SOURCE}:convolve_block", "*bf16 *bf16 *fp32 *bf16 i64 *i32 i32 i32 i32 i32 i32", BLOCK=_BLOCK
)


def _copy_reference(out: Tensor, x: Tensor, rows: Tensor | None = None) -> None:
    out.copy_(x if rows is None else x[rows])


@with_reference(_copy_reference)
def copy_rows(out: Tensor, x: Tensor, rows: Tensor | None = None) -> None:
    """Sets `out` to `x[rows]`, or to `x`. The rows of either may be any distance apart."""
    count, width = out.shape
    COPY_ROWS.launch(
        (count, ceil_div(width, _BLOCK)), out, out.stride(0), x, x.stride(0), rows, rows is not None, width
    )


def _convolve_reference(
    out: Tensor, x: Tensor, constants: Tensor, predicted: Tensor, starts: Tensor, add: bool
) -> Tensor:
    rows = torch.arange(len(x), device=x.device)
    firsts = starts[:-1].repeat_interleave(starts.diff(), output_size=len(x))
    taps = constants + predicted.float().repeat_interleave(x.shape[1] // predicted.shape[2], 2)
    total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
    for tap in range(len(constants)):
        total += (taps[:, tap] * x[(rows - tap).clamp(min=0)]).where((rows - tap >= firsts)[:, None], 0)
    return out.copy_(total)


@with_reference(_convolve_reference)
def convolve_block(out: Tensor, x: Tensor, constants: Tensor, predicted: Tensor, starts: Tensor, add: bool) -> Tensor:
    """A causal convolution over each sequence's rows of `x`, written or added to `out`. Both are contiguous.

    Row r - t has the weight `constants[t, feature] + predicted[r, t, group of the feature]`.
    """
    (rows, width), (_, taps, groups) = x.shape, predicted.shape
    CONVOLVE_BLOCK.launch(
        (rows, ceil_div(width, _BLOCK)),
        *(out, x, constants, predicted, predicted.stride(0), starts, len(starts), width, taps, groups, add),
    )
    return out
