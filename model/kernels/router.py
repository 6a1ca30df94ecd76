"""An RMSNorm and a small BF16 GEMM of its result in one launch. With few tokens, a launch costs more than either."""

from functools import cache

import torch
from torch import Tensor

from cutlass_plans.runtime import Kernel, TritonFunction
from cutlass_plans.weights import ceil_div
from mirgemm.model.kernels.blocks import row_block
from mirgemm.model.kernels.dispatch import with_reference
from mirgemm.model.kernels.rows import Norm, normalized

_MOST_TOKENS, _MOST_OUTPUTS = 8, 512  # each token reads the whole weight from L2
_MOST_PROGRAMS = 256  # about as many as an H100 runs at once
_WEIGHTS = 1 << 14  # that one program holds in its registers


def suits(x: Tensor, outputs: int) -> bool:
    """Whether `norm_and_multiply` can take `x` in one wave of programs."""
    tokens, width = x.shape
    if tokens > _MOST_TOKENS or outputs > _MOST_OUTPUTS or not _fits(width) or not x.is_contiguous():
        return False
    return tokens * ceil_div(outputs, _rows(width)) <= _MOST_PROGRAMS


def _reference(x: Tensor, norm: Norm, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = (normalized(x, norm.eps) * norm.weight).bfloat16()
    return x, (x.double() @ weight.double().T + (0 if bias is None else bias)).to(dtype)


@with_reference(_reference)
def norm_and_multiply(
    x: Tensor, norm: Norm, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """norm(x), and that times the transposed `weight`, plus the float32 `bias`, in BF16 or float32."""
    (tokens, width), outputs = x.shape, len(weight)
    normed, out = torch.empty_like(x), x.new_empty(tokens, outputs, dtype=dtype)
    _function(width).launch(
        (ceil_div(outputs, _rows(width)), tokens),
        *(normed, out.view(torch.uint8), dtype == torch.float32, outputs),
        *(x, norm.weight, norm.eps, weight, bias, bias is not None),
    )
    return normed, out


def router_kernels(width: int, arch: str) -> list[Kernel]:
    return [_function(width).kernel(arch)] if _fits(width) else []


def _fits(width: int) -> bool:
    return width % 8 == 0 and width <= row_block(width)


def _rows(width: int) -> int:
    return min(_WEIGHTS // row_block(width), 8)


@cache
def _function(width: int) -> TritonFunction:
    return TritonFunction.of(
        "mirgemm.model.kernels.triton.router:norm_and_multiply",
        "*bf16:16 *u8:16 i32 i32 *bf16:16 *fp32:16 fp32 *bf16:16 *fp32 i32",
        warps=min(max(row_block(width) // 256, 1), 8),
        WIDTH=width,
        BLOCK=row_block(width),
        ROWS=_rows(width),
    )
