"""The product in one call: by the best plan on a GPU, and by the definition on the CPU."""

import torch
from torch import Tensor

from ..runtime.kernel import Kernel
from ..weights.encoding import Encoding, round_up
from ..weights.packing import Form, PackedWeight
from .kernel import GemmKernel
from .plan import plan_on
from .reference import reference_matmul
from .spec import Spec, check_operands
from .tiles import tiles


def matmul(
    x: Tensor,
    weight: PackedWeight,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    residual: Tensor | None = None,
    offsets: Tensor | None = None,
    settled: bool = False,
    deterministic: bool = False,
) -> Tensor:
    """`x W^T` with the weight's epilogue, for bfloat16 `x` of [tokens, K].

    The result is written to `out`, or added to `residual` in place, and has that tensor's type. For stacked experts the
    rows are sorted by expert, and int32 `offsets` says where each one's begin and where the last one's end. If an
    earlier product on the stream has used them they are `settled`, and this one starts to read its weights sooner.
    """
    form = weight.form
    if x.dim() != 2 or x.shape[1] != form.in_features or x.dtype != torch.bfloat16 or x.device != weight.device:
        found = f"{x.dtype} {list(x.shape)} on {x.device}"
        raise ValueError(f"x is {found}; expected torch.bfloat16 [tokens, {form.in_features}] on {weight.device}")
    if out is not None and residual is not None:
        raise ValueError("both out and residual are given; the residual is itself the output")
    tokens, accumulate = x.shape[0], residual is not None
    out = out if residual is None else residual
    if out is None:
        out = x.new_empty((tokens, form.out_features), dtype=out_dtype)
    if not x.is_cuda:
        check_operands(Spec(tokens, form, out.dtype), x, out, offsets, x.device)
        return out.copy_(reference_matmul(x, weight, out.dtype, residual, offsets, deterministic))
    if not tokens:
        return out
    stride, inner_stride = x.stride()
    if inner_stride != 1 or stride % 8 or not stride or x.data_ptr() % 16:
        x = x.new_empty(tokens, round_up(form.in_features, 8))[:, : form.in_features].copy_(x)
    plan = plan_on(Spec(tokens, form, out.dtype, accumulate, deterministic, settled), x.get_device())
    return plan.execute(x, weight, out, offsets)


def gemm_kernels(weight: Form | Encoding, arch: str, deterministic: bool = False) -> list[Kernel]:
    """Every binary that `matmul` can reach with such a weight, at any token count and on any card of that target."""
    encoding = weight.encoding if isinstance(weight, Form) else weight
    return [GemmKernel(encoding, tile, arch) for tile in tiles(encoding, arch, deterministic)]
