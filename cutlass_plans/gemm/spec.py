"""What a plan computes, apart from how."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..weights.block_scaled import read_operand, swizzled_bytes
from ..weights.encoding import round_up
from ..weights.formats import FORMATS
from ..weights.packing import Form

FP8_COLUMNS = 128  # a row of FP8 inputs is padded to whole swizzled rows of shared memory


class Spec(NamedTuple):
    """`tokens` inputs times a weight of that form. With experts, `tokens` counts the inputs of them all."""

    tokens: int
    form: Form
    out_dtype: torch.dtype = torch.bfloat16
    accumulate: bool = False  # the result is added to the output
    deterministic: bool = False  # a token's bits do not depend on `tokens`
    settled: bool = False  # an earlier plan on the stream has used these offsets, so they need not be waited for
    input_format: str = "bf16"  # "fp8" if the weight is packed for it; with a block-scaled weight, that weight's format

    def __str__(self) -> str:
        form = self.form
        experts = f"{form.experts}x" if form.experts else ""
        gated = " gated" if form.gate else ""
        tokens = f"{self.tokens} tokens" + f" in {self.input_format}" * (self.input_format != "bf16")
        return f"{form.encoding.name} {experts}{form.out_features}x{form.in_features}{gated}, {tokens}"


class QuantizedInput(NamedTuple):
    """An input in "nvfp4" or "mxfp4", as `weights/block_scaled.py` lays it out, or in "fp8", as `fp8_input.py` does."""

    format: str
    codes: Tensor  # uint8: for FP4 [tokens, K / 2], and for FP8 [tokens, padded K]
    scales: Tensor  # for FP4 uint8, swizzled, and for FP8 float32 [tokens]

    def dequantized(self) -> Tensor:
        """The bfloat16 [tokens, K] of an FP4 input, which is exact."""
        if self.format == "fp8":
            raise ValueError("an FP8 input has no exact form in bfloat16; `matmul` takes it as it is")
        return read_operand(*self).dequantize().bfloat16()


Input = Tensor | QuantizedInput  # a plain tensor is bfloat16 [tokens, K]


def check_formats(spec: Spec) -> None:
    """A weight for FP8 inputs takes BF16 ones too, but they would give a token other bits."""
    also_bf16 = spec.form.encoding.for_fp8 and not spec.deterministic
    if spec.input_format != spec.form.input_format and not (also_bf16 and spec.input_format == "bf16"):
        raise ValueError(f"the input is in {spec.input_format}; the weight is packed for {spec.form.input_format}")


def check_operands(spec: Spec, x: Input, out: Tensor, offsets: Tensor | None, device: torch.device) -> None:
    tokens, form = spec.tokens, spec.form
    _expect_format(x.format if isinstance(x, QuantizedInput) else "bf16", spec)
    if not isinstance(x, QuantizedInput):
        _expect("x", x, (tokens, form.in_features), torch.bfloat16, device)
    elif x.format == "fp8":
        _expect("x.codes", x.codes, (tokens, round_up(form.in_features, FP8_COLUMNS)), torch.uint8, device)
        _expect("x.scales", x.scales, (tokens,), torch.float32, device)
    else:
        _expect("x.codes", x.codes, (tokens, form.in_features // 2), torch.uint8, device)
        scale_bytes = swizzled_bytes(tokens, form.in_features // FORMATS[x.format].group)
        _expect("x.scales", x.scales, (scale_bytes,), torch.uint8, device)
    _expect("out", out, (tokens, form.out_features), spec.out_dtype, device)
    if (offsets is None) != (form.experts == 0):
        raise ValueError(f"the weight has {form.experts} experts; offsets must be given exactly if it has any")
    if offsets is not None:
        _expect("offsets", offsets, (form.experts + 1,), torch.int32, device)


def _expect_format(found: str, spec: Spec) -> None:
    if found != spec.input_format:
        raise ValueError(f"x is in {found}; expected {spec.input_format}")


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} is {found}; expected {dtype} {list(shape)} on {device}")
    if tensor.stride(-1) != 1 and shape[-1] > 1 and tensor.is_cuda:
        raise ValueError(f"{name} has strides {tensor.stride()}; expected 1 along its last axis")
