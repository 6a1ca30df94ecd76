"""Small operations on rows: embedding, a normed residual, the logit soft cap, and gates that no GEMM applies."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from cutlass_plans.gemm import apply_gate, stride_multiple
from cutlass_plans.runtime import Kernel, TritonFunction
from cutlass_plans.weights import Gate, ceil_div
from mirgemm.model.kernels.blocks import row_block, row_warps
from mirgemm.model.kernels.dispatch import with_reference

_SOURCE = "mirgemm.model.kernels.triton.rows"
_BLOCK = 1024
_SOFT_CAP = TritonFunction.of(f"{_SOURCE}:soft_cap", "*fp32 i64 i32 fp32", BLOCK=_BLOCK)
_ACTIVATE = {
    dtype: TritonFunction.of(f"{_SOURCE}:activate", f"*{name} *fp32 *fp32 i32 fp32 fp32 fp32 fp32", BLOCK=_BLOCK)
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float32, "fp32"))
}


@dataclass(frozen=True)
class Norm:
    """An RMSNorm."""

    weight: Tensor  # float32, contiguous
    eps: float
    constant: bool = True  # no recent kernel wrote `weight`, so it may be read before they have finished


def normalized(x: Tensor, eps: float) -> Tensor:
    """In float64, where the order of the sum, which may vary with the batch, is lost in the rounding that follows."""
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _embed_reference(table: Tensor, tokens: Tensor, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    rows = (table[tokens].float() * scale).bfloat16()
    return rows if out is None else out.copy_(rows)


@with_reference(_embed_reference)
def embed(table: Tensor, tokens: Tensor, scale: float = 1.0, out: Tensor | None = None) -> Tensor:
    """The tokens' rows of `table`. No later kernel starts until all work before this one has finished."""
    width = table.shape[1]
    out = table.new_empty(tokens.shape[0], width) if out is None else out
    _embed(width).launch((tokens.shape[0], ceil_div(width, _BLOCK)), out, table, tokens, table.stride(0), scale)
    return out


@cache
def _embed(width: int) -> TritonFunction:
    signature = f"*bf16:16 *bf16:16 *i32 i64:{stride_multiple(width)} fp32"
    return TritonFunction.of(f"{_SOURCE}:embed", signature, WIDTH=width, BLOCK=_BLOCK)


def embed_kernels(width: int, arch: str) -> list[Kernel]:
    return [_embed(width).kernel(arch)]


def _add_normed_reference(hidden: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
    return hidden.copy_((hidden + normalized(x, norm.eps) * norm.weight) * scale)


@with_reference(_add_normed_reference)
def add_normed(hidden: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
    """Sets `hidden`, which is contiguous, to (hidden + norm(x)) * scale."""
    rows, width = x.shape
    grid = (rows, ceil_div(width, row_block(width)))
    _add_normed(width).launch(grid, hidden, x.contiguous(), norm.weight, norm.eps, scale)
    return hidden


@cache
def _add_normed(width: int) -> TritonFunction:
    signature = "*bf16:16 *bf16:16 *fp32:16 fp32 fp32"
    return TritonFunction.of(
        f"{_SOURCE}:add_normed", signature, warps=row_warps(width), WIDTH=width, BLOCK=row_block(width)
    )


def add_normed_kernels(width: int, arch: str) -> list[Kernel]:
    return [_add_normed(width).kernel(arch)]


def _soft_cap_reference(logits: Tensor, cap: float) -> Tensor:
    for row in logits:  # one at a time, since a vectorised tanh may round by where an element lies
        row.div_(cap).tanh_().mul_(cap)
    return logits


@with_reference(_soft_cap_reference)
def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """Sets float32 `logits` to cap * tanh(logits / cap)."""
    rows, width = logits.shape
    _SOFT_CAP.launch((rows, ceil_div(width, _BLOCK)), logits, logits.stride(0), width, cap)
    return logits


def soft_cap_kernels(arch: str) -> list[Kernel]:
    return [_SOFT_CAP.kernel(arch)]


def _activate_reference(gate: Tensor, up: Tensor, constants: Gate, dtype: torch.dtype) -> Tensor:
    return apply_gate(constants, gate, up).to(dtype)


@with_reference(_activate_reference)
def activate(gate: Tensor, up: Tensor, constants: Gate, dtype: torch.dtype) -> Tensor:
    """The gated activation of two contiguous float32 GEMMs that could not share a launch, and so an epilogue."""
    out = torch.empty_like(gate, dtype=dtype)
    rows, width = gate.shape
    _ACTIVATE[dtype].launch((rows, ceil_div(width, _BLOCK)), out, gate, up, width, *constants)
    return out


def activate_kernels(arch: str) -> list[Kernel]:
    return [function.kernel(arch) for function in _ACTIVATE.values()]


def _multiply_by_gate_reference(x: Tensor, gate: Tensor, activation: Gate | None) -> Tensor:
    x, gate = x.double(), gate.double().flatten(1)
    return (x * gate.sigmoid() if activation is None else apply_gate(activation, gate, x)).bfloat16()


@with_reference(_multiply_by_gate_reference)
def multiply_by_gate(x: Tensor, gate: Tensor, activation: Gate | None) -> Tensor:
    """x * activation(gate), where None is the sigmoid. `x` is [rows, features], and `gate` [rows, parts, width]."""
    rows, parts, width = gate.shape
    out, (slope, cubic, *_) = x.new_empty(x.shape), activation or Gate.SILU
    _multiply_by_gate(parts, width, activation is None).launch(
        (rows, ceil_div(parts * width, _BLOCK)), out, x, x.stride(0), gate, *gate.stride()[:2], slope, cubic
    )
    return out


@cache
def _multiply_by_gate(parts: int, width: int, sigmoid: bool) -> TritonFunction:
    source, stride = f"*bf16:{2 * stride_multiple(width)}", f"i64:{stride_multiple(width)}"
    signature = f"*bf16:16 {source} {stride} {source} {stride} {stride} fp32 fp32"
    return TritonFunction.of(
        f"{_SOURCE}:multiply_by_gate", signature, PARTS=parts, WIDTH=width, SIGMOID=sigmoid, BLOCK=_BLOCK
    )


def multiply_by_gate_kernels(parts: int, width: int, activation: Gate | None, arch: str) -> list[Kernel]:
    return [_multiply_by_gate(parts, width, activation is None).kernel(arch)]
