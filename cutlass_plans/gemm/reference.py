"""What every plan computes, in plain PyTorch. It is also the CPU path."""

from itertools import pairwise
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..weights.encoding import Gate
from ..weights.packing import GATE_ROWS, PackedWeight

# Widening costs far more than a token's product, so the CPU keeps the result for as long as the weight lives.
_widened: WeakKeyDictionary[PackedWeight, tuple[int, Tensor]] = WeakKeyDictionary()


def reference_matmul(
    x: Tensor,
    weight: PackedWeight,
    out_dtype: torch.dtype = torch.bfloat16,
    residual: Tensor | None = None,
    offsets: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """`residual + gate(x W^T * column_scale + bias)`, summed in FP32 and rounded before the residual is added."""
    form = weight.form
    widened = _cached_widening(weight)
    bounds = [0, len(x)] if offsets is None else offsets.tolist()
    y = torch.zeros(len(x), form.rows, device=x.device)
    for expert, (first, end) in enumerate(pairwise(bounds)):
        if first == end:
            continue
        rows = slice(expert * form.rows, (expert + 1) * form.rows)
        y[first:end] = _product(x[first:end].float(), widened[rows].float(), deterministic)
        if weight.column_scale is not None:
            y[first:end] *= weight.column_scale[rows]
        if weight.bias is not None:
            y[first:end] += weight.bias[rows]
    if form.gate:
        gate, up = y.unflatten(1, (-1, 2, GATE_ROWS)).unbind(2)
        y = apply_gate(form.gate, gate.flatten(1), up.flatten(1))
    y = y[:, : form.out_features].to(out_dtype).contiguous()
    return y if residual is None else residual + y


def apply_gate(constants: Gate, gate: Tensor, up: Tensor) -> Tensor:
    linear, cubic, limit, offset = constants
    g = gate.double().clamp(max=limit)  # in float32, PyTorch's vector and scalar sigmoids round differently
    return (g * torch.sigmoid(g * (linear + cubic * g * g)) * (up.clamp(-limit, limit) + offset)).float()


def _product(x: Tensor, w: Tensor, deterministic: bool) -> Tensor:
    if deterministic:  # BLAS chooses its order of summation by the number of rows, and by their alignment
        return torch.stack([w @ row.clone() for row in x])
    return x @ w.T


def _cached_widening(weight: PackedWeight) -> Tensor:
    if weight.codes.is_cuda or weight.form.encoding.format == "bf16":
        return weight.widened()
    writes = sum(t._version for t in (weight.codes, weight.scales) if t is not None and not t.is_inference())
    if weight not in _widened or _widened[weight][0] != writes:
        _widened[weight] = writes, weight.widened()
    return _widened[weight][1]
