"""Preparing a GEMM's input in one launch: RMSNorm, the gather that act-order needs, and FP4 or FP8 quantization."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from cutlass_plans.gemm import QuantizedInput, aligned_rows, empty_fp8, fp8_blocks, quantize_fp8, stride_multiple
from cutlass_plans.runtime import Kernel, TritonFunction
from cutlass_plans.weights import (
    FP4_GROUP,
    ceil_div,
    encode_e2m1,
    join_nibbles,
    round_to_e2m1,
    round_up,
    swizzle,
    swizzled_bytes,
)
from mirgemm.model.kernels.blocks import row_block, row_warps
from mirgemm.model.kernels.dispatch import with_reference
from mirgemm.model.kernels.rows import Norm, normalized


@dataclass(frozen=True)
class InputForm:
    """How a weight wants its input. For stacked experts, `order` and `scale` have a row for each."""

    order: Tensor | None = None  # int32 [K]: the weight's column k multiplies x[order[k]]
    fp4: str | None = None  # "nvfp4" or "mxfp4", to quantize the input
    scale: Tensor | None = None  # float32 [1]: NVFP4's static input scale g, unused without `fp4`
    codes: bool = False  # the GEMM takes FP4 codes and scales, from `quantize`, and not their products in BF16

    @property
    def is_plain(self) -> bool:
        return self.order is None and self.fp4 is None


PLAIN = InputForm()


def _prepare_reference(
    x: Tensor, norm: Norm | None, form: InputForm = PLAIN, rows: Tensor | None = None, experts: Tensor | None = None
) -> Tensor:
    x = _arranged(x if rows is None else x[rows], norm, form, experts)
    if form.fp4 is None:
        return x
    values, scales = _quantized(x, form, experts)
    return (values * scales[..., None]).flatten(1).bfloat16()


@with_reference(_prepare_reference)
def prepare(
    x: Tensor, norm: Norm | None, form: InputForm = PLAIN, rows: Tensor | None = None, experts: Tensor | None = None
) -> Tensor:
    """norm(x[rows]) in `form`, as BF16. `experts` names each row's expert.

    A quantized input is dequantized again, to code * block scale, which is exact. The GEMM must still be scaled by g.
    """
    count, width = x.shape[0] if rows is None else rows.shape[0], x.shape[1]
    out = x.new_empty(count, width)
    _launch(out, None, count, x, norm, form, rows, experts)
    return out


def _quantize_reference(x: Tensor, norm: Norm | None, form: InputForm) -> QuantizedInput:
    assert form.fp4 is not None
    values, scales = _quantized(_arranged(x, norm, form, None), form, None)
    codes = encode_e2m1(values.abs(), values.signbit()).flatten(1)
    scale_type = torch.float8_e4m3fn if form.fp4 == "nvfp4" else torch.float8_e8m0fnu
    return QuantizedInput(form.fp4, join_nibbles(codes), swizzle(scales.to(scale_type).view(torch.uint8)))


@with_reference(_quantize_reference)
def quantize(x: Tensor, norm: Norm | None, form: InputForm) -> QuantizedInput:
    """norm(x) in `form`, as FP4 codes and their scales."""
    assert form.fp4 is not None
    count, width = x.shape
    codes = x.new_empty(count, width // 2, dtype=torch.uint8)
    scales = codes.new_empty(swizzled_bytes(count, width // FP4_GROUP[form.fp4]))
    _launch(codes, scales, round_up(count, 128), x, norm, form, None, None)
    return QuantizedInput(form.fp4, codes, scales)


def _prepare_fp8_reference(
    x: Tensor, norm: Norm | None, form: InputForm = PLAIN, experts: Tensor | None = None
) -> QuantizedInput:
    return quantize_fp8(_arranged(x, norm, form, experts))


@with_reference(_prepare_fp8_reference)
def prepare_fp8(x: Tensor, norm: Norm | None, form: InputForm = PLAIN, experts: Tensor | None = None) -> QuantizedInput:
    """norm(x) in the order of `form`, as FP8 codes with a scale for each row. `experts` names each row's expert."""
    x, out, ordered = aligned_rows(x), empty_fp8(x, len(x)), form.order is not None
    _fp8_function(x.shape[1], norm is not None, ordered, ordered and experts is not None).launch(
        (len(x),),
        *(out.codes, out.scales, x, x.stride(0)),
        *((norm.weight, norm.eps) if norm else (None, 0.0)),
        *(form.order, experts),
        dependent=norm is None or norm.constant,
    )
    return out


def fp8_input_kernel(
    width: int, arch: str, *, norm: bool = False, order: bool = False, experts: bool = False
) -> Kernel:
    return _fp8_function(width, norm, order, order and experts).kernel(arch)


def input_kernel(
    width: int,
    arch: str,
    *,
    norm: bool = False,
    rows: bool = False,
    order: bool = False,
    fp4: str | None = None,
    experts: bool = False,
    codes: bool = False,
) -> Kernel:
    """The binary of `prepare` with those arguments given, or with `codes` that of `quantize`."""
    return _function(width, norm, rows, order, fp4, experts, codes).kernel(arch)


def _arranged(x: Tensor, norm: Norm | None, form: InputForm, experts: Tensor | None) -> Tensor:
    if norm is not None:
        x = (normalized(x, norm.eps) * norm.weight).bfloat16()
    if form.order is None:
        return x
    return x[:, form.order] if experts is None else x.gather(1, form.order[experts].long())


def _quantized(x: Tensor, form: InputForm, experts: Tensor | None) -> tuple[Tensor, Tensor]:
    """E2M1 values [rows, blocks, group] and their scales [rows, blocks], as float32."""
    assert form.fp4 is not None
    groups = x.float().unflatten(1, (-1, FP4_GROUP[form.fp4]))
    largest = groups.abs().amax(-1)
    if form.scale is None:
        scales = torch.exp2((largest.frexp().exponent - 3).clamp(min=-126).float()) * (largest > 0)
        divisors = scales
    else:
        g = form.scale if experts is None else form.scale[experts].view(-1, 1)
        scales = (largest / (6 * g)).clamp(max=448).to(torch.float8_e4m3fn).float()
        divisors = scales * g
    magnitudes = round_to_e2m1(torch.where(scales[..., None] > 0, groups.abs() / divisors[..., None], 0))
    return torch.where(groups < 0, -magnitudes, magnitudes), scales


def _launch(
    out: Tensor,
    out_scales: Tensor | None,
    programs: int,
    x: Tensor,
    norm: Norm | None,
    form: InputForm,
    rows: Tensor | None,
    experts: Tensor | None,
) -> None:
    x, width = aligned_rows(x), x.shape[1]
    given = (norm is not None, rows is not None, form.order is not None, form.fp4, experts is not None)
    _function(width, *given, out_scales is not None).launch(
        (programs, ceil_div(width, row_block(width))),
        *(out, out_scales, x, x.stride(0), out.shape[0], rows),
        *((norm.weight, norm.eps) if norm else (None, 0.0)),
        *(form.order, form.scale, experts),
        dependent=norm is None or norm.constant,
    )


@cache
def _function(
    width: int, norm: bool, rows: bool, order: bool, fp4: str | None, experts: bool, codes: bool
) -> TritonFunction:
    out_type = "u8" if codes else "bf16"
    return TritonFunction.of(
        "mirgemm.model.kernels.triton.inputs:prepare",
        f"*{out_type}:16 *u8 *bf16:16 i64:{stride_multiple(width)} i32 *i32 *fp32:16 fp32 *i32:16 *fp32 *i32",
        warps=row_warps(width),
        WIDTH=width,
        BLOCK=row_block(width),
        NORM=norm,
        ROWS=rows,
        ORDER=order,
        EXPERTS=experts,
        GROUP=FP4_GROUP[fp4] if fp4 else 0,
        CODES=codes,
    )


@cache
def _fp8_function(width: int, norm: bool, order: bool, experts: bool) -> TritonFunction:
    return TritonFunction.of(
        "mirgemm.model.kernels.triton.inputs:prepare_fp8",
        f"*u8:16 *fp32 *bf16:16 i64:{stride_multiple(width)} *fp32:16 fp32 *i32:16 *i32",
        **fp8_blocks(width),
        NORM=norm,
        ORDER=order,
        EXPERTS=experts,
    )
