"""A GEMM in one call: by the best plan on a GPU, and by the reference on the CPU."""

import torch
from torch import Tensor

from ..runtime.kernel import Kernel
from ..weights.encoding import Encoding, round_up
from ..weights.packing import Form, PackedWeight
from .fp8_input import best_input_format
from .kernel import GemmKernel
from .planning import plan_on
from .quantizer import quantize_input
from .reference import reference_matmul
from .spec import Input, QuantizedInput, Spec, check_formats, check_operands
from .stock import block_scaled
from .tiles import tiles


def matmul(
    x: Input,
    weight: PackedWeight,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    residual: Tensor | None = None,
    offsets: Tensor | None = None,
    settled: bool = False,
    deterministic: bool = False,
) -> Tensor:
    """`x W^T` with the weight's epilogue, for bfloat16 `x` of [tokens, K], or a quantized one if the weight wants that.

    The result is written to `out`, or added to `residual` in place, and has that tensor's type. For stacked experts the
    tokens are sorted by expert, and int32 `offsets` says where each one's begin and where the last one's end. If an
    earlier GEMM on the stream has used them they are `settled`, and this one starts to read its weights sooner.
    For a weight that is packed with `activations="fp8"`, a bfloat16 `x` is quantized first if that is faster.
    """
    form = weight.form
    if isinstance(x, QuantizedInput):
        input_format, values, tokens = x.format, x.codes, len(x.codes)
    else:
        shape = x.shape
        if len(shape) != 2 or shape[1] != form.in_features or x.dtype != torch.bfloat16 or x.device != weight.device:
            found = f"{x.dtype} {list(shape)} on {x.device}"
            raise ValueError(f"x is {found}; expected torch.bfloat16 [tokens, {form.in_features}] on {weight.device}")
        input_format, values, tokens = "bf16", x, shape[0]
        if form.encoding.for_fp8 and best_input_format(form, tokens, deterministic) == "fp8":
            input_format, x = "fp8", quantize_input(x)
    if residual is not None:
        if out is not None:
            raise ValueError("both out and residual are given; the residual is itself the output")
        out = residual
    elif out is None:
        out = values.new_empty((tokens, form.out_features), dtype=out_dtype)
    if not tokens:
        return out
    spec = Spec(tokens, form, out.dtype, residual is not None, deterministic, settled, input_format)
    if not values.is_cuda:
        check_formats(spec)
        check_operands(spec, x, out, offsets, weight.device)
        return out.copy_(reference_matmul(x, weight, out.dtype, residual, offsets, deterministic))
    if values is x:
        stride, inner_stride = values.stride()
        if inner_stride != 1 or stride % 8 or not stride or values.data_ptr() % 16:  # TMA needs aligned rows
            x = values.new_empty(tokens, round_up(form.in_features, 8))[:, : form.in_features].copy_(values)
    plan = plan_on(spec, values.get_device())
    workspace = out.new_empty(plan.workspace_bytes, dtype=torch.uint8) if plan.workspace_bytes else None
    return plan.execute(x, weight, out, offsets, True, workspace)


def gemm_kernels(weight: Form | Encoding, arch: str, deterministic: bool = False) -> list[Kernel]:
    """Every GEMM that `matmul` can reach with such a weight, at any token count and on any card of that target."""
    if isinstance(weight, Form) and weight.block_scaled:
        return block_scaled.kernels(weight, arch, deterministic)
    encoding = weight.encoding if isinstance(weight, Form) else weight
    return [GemmKernel(encoding, tile, arch) for tile in tiles(encoding, arch, deterministic)]
