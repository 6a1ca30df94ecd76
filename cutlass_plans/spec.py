"""What a plan computes, apart from how."""

from typing import NamedTuple

import torch

from .packing import Form


class Spec(NamedTuple):
    """`tokens` rows times a weight of that form. With experts, `tokens` counts the rows of them all."""

    tokens: int
    form: Form
    out_dtype: torch.dtype = torch.bfloat16
    accumulate: bool = False  # the result is added to the output
    deterministic: bool = False  # a row's bits do not depend on `tokens`

    def __str__(self) -> str:
        form = self.form
        experts = f"{form.experts}x" if form.experts else ""
        gated = " gated" if form.gate else ""
        return f"{form.encoding.name} {experts}{form.out_features}x{form.in_features}{gated}, {self.tokens} tokens"
