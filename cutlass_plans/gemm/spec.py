"""What a plan computes, apart from how."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..weights.packing import Form


class Spec(NamedTuple):
    """`tokens` rows times a weight of that form. With experts, `tokens` counts the rows of them all."""

    tokens: int
    form: Form
    out_dtype: torch.dtype = torch.bfloat16
    accumulate: bool = False  # the result is added to the output
    deterministic: bool = False  # a row's bits do not depend on `tokens`
    settled: bool = False  # an earlier plan on the stream has used these offsets, so they need not be waited for

    def __str__(self) -> str:
        form = self.form
        experts = f"{form.experts}x" if form.experts else ""
        gated = " gated" if form.gate else ""
        return f"{form.encoding.name} {experts}{form.out_features}x{form.in_features}{gated}, {self.tokens} tokens"


def check_operands(spec: Spec, x: Tensor, out: Tensor, offsets: Tensor | None, device: torch.device) -> None:
    tokens, form, out_dtype = spec[:3]
    _expect("x", x, (tokens, form.in_features), torch.bfloat16, device)
    _expect("out", out, (tokens, form.out_features), out_dtype, device)
    if (offsets is None) != (form.experts == 0):
        raise ValueError(f"the weight has {form.experts} experts; offsets must be given exactly if it has any")
    if offsets is not None:
        _expect("offsets", offsets, (form.experts + 1,), torch.int32, device)


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} is {found}; expected {dtype} {list(shape)} on {device}")
    if tensor.stride(-1) != 1 and shape[-1] > 1 and tensor.is_cuda:
        raise ValueError(f"{name} has strides {tensor.stride()}; expected 1 along its last axis")
