"""Random operands for a spec and the reference's result, against which any plan for it can be checked."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..weights.block_scaled import swizzle
from ..weights.samples import random_packed, random_weight
from .fp8_input import quantize_fp8
from .plan import Plan
from .reference import reference_matmul
from .spec import Input, QuantizedInput, Spec

TOLERANCE = 4e-3  # of any token's norm. Rounding to BF16 costs half of it.
EXPERTS = 5  # of a grouped case: two get no token, one gets one, and one gets most


class Case:
    """The operands are drawn, and the reference is run, on `home`. Plans run on `device`."""

    def __init__(self, spec: Spec, home: torch.device | str, device: torch.device | str) -> None:
        form, tokens, generator = spec.form, spec.tokens, torch.Generator(home).manual_seed(0)
        weight = random_packed(form, home, generator)
        ends = [0, 0, 1, tokens - 7, tokens - 7, tokens]
        offsets = torch.tensor(ends, dtype=torch.int32, device=home) if form.experts else None
        x: Input
        self._x: Input
        if spec.input_format == "bf16":
            room = _in_nan(tokens, form.in_features, torch.bfloat16, generator)
            x, self._x = _inner(room, form.in_features), _inner(room.to(device), form.in_features)
        elif spec.input_format == "fp8":
            sizes = 2 ** torch.randn(tokens, 1, generator=generator, device=home)
            x = quantize_fp8(sizes * torch.randn(tokens, form.in_features, generator=generator, device=home))
            codes, scales = pad(x.codes, (16, 16, 1, 1), value=0xFF), pad(x.scales, (1, 1), value=torch.nan)
            self._x = QuantizedInput(x.format, codes.to(device)[1:-1, 16:-16], scales.to(device)[1:-1])
        else:
            values = random_weight(form.encoding, tokens, form.in_features, home, generator)
            assert values.scales is not None
            x = QuantizedInput(values.format, values.codes, swizzle(values.scales.view(torch.uint8)))
            self._x = QuantizedInput(x.format, x.codes.to(device), x.scales.to(device))
        self._before = _in_nan(tokens, form.out_features, spec.out_dtype, generator)
        residual = _inner(self._before, form.out_features) if spec.accumulate else None
        # FP8 sums differ by enough to round many outputs the other way, so their reference is not rounded at all.
        exact_type = torch.float32 if spec.input_format == "fp8" else spec.out_dtype
        self._expected = reference_matmul(x, weight, exact_type, residual, offsets).float()
        weight = weight.to(device)
        self._weight = weight.followed_by(weight)  # so that the prefetch runs too
        self._offsets = None if offsets is None else offsets.to(device)

    def error(self, plan: Plan) -> float:
        """The worst token's, relative to its norm. It is infinite if the plan wrote NaN, or outside its output."""
        width, room = plan.spec.form.out_features, self._before.to(plan.device, copy=True)
        workspace = room.new_empty(plan.workspace_bytes, dtype=torch.uint8)
        plan.execute(self._x, self._weight, _inner(room, width), self._offsets, workspace=workspace)
        room = room.to(self._before.device)
        if not torch.equal(room.isnan(), self._before.isnan()):
            return math.inf
        errors = (_inner(room, width) - self._expected).norm(dim=1) / self._expected.norm(dim=1)
        return float(errors.max()) / _roundings(plan.spec)


def _roundings(spec: Spec) -> int:
    """Of about BF16's size. A stock kernel rounds a gate's two operands too, and FP8 tensor cores truncate sums."""
    return 3 if spec.form.block_scaled and spec.form.gate else 2 if spec.input_format == "fp8" else 1


def _in_nan(tokens: int, width: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Random values with a border of NaN, which a read or a write out of bounds would meet."""
    room = torch.full((tokens + 2, width // 8 * 8 + 24), torch.nan, dtype=dtype, device=generator.device)
    _inner(room, width).copy_(torch.randn(tokens, width, generator=generator, device=generator.device))
    return room


def _inner(room: Tensor, width: int) -> Tensor:
    return room[1:-1, 8 : 8 + width]
