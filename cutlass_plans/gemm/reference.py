"""What every plan computes, in plain PyTorch. It is also the CPU path."""

from itertools import pairwise
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..weights.encoding import Gate
from ..weights.packing import GATE_ROWS, PackedWeight
from .fp8_input import fp8_values
from .spec import Input, QuantizedInput

# Dequantizing costs far more than a token's GEMM, so the CPU keeps the result for as long as the weight lives.
_dequantized: WeakKeyDictionary[PackedWeight, tuple[int, dict[str, Tensor]]] = WeakKeyDictionary()


def reference_matmul(
    x: Input,
    weight: PackedWeight,
    out_dtype: torch.dtype = torch.bfloat16,
    residual: Tensor | None = None,
    offsets: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """`residual + gate(x W^T * column_scale + bias)`, summed in FP32 and rounded before the residual is added."""
    form, token_scales = weight.form, None
    if isinstance(x, QuantizedInput):
        x, token_scales = (fp8_values(x, form.in_features), x.scales) if x.format == "fp8" else (x.dequantized(), None)
    values = _cached_values(weight, "bf16" if token_scales is None else "fp8")
    bounds = [0, len(x)] if offsets is None else offsets.tolist()
    y = torch.zeros(len(x), form.rows, dtype=torch.float32, device=x.device)
    for expert, (first, end) in enumerate(pairwise(bounds)):
        if first == end:
            continue
        rows = slice(expert * form.rows, (expert + 1) * form.rows)
        y[first:end] = _multiply(x[first:end].float(), values[rows].float(), deterministic)
        if token_scales is not None:
            y[first:end] *= token_scales[first:end, None]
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


def _multiply(x: Tensor, w: Tensor, deterministic: bool) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # which would round the sums
        if deterministic:  # BLAS chooses its order of summation by the number of tokens, and by their alignment
            return torch.stack([w @ row.clone() for row in x])
        return x @ w.T


def _cached_values(weight: PackedWeight, input_format: str) -> Tensor:
    if weight.codes.is_cuda or weight.form.encoding.format == "bf16":
        return weight.dequantized(input_format)
    writes = sum(t._version for t in (weight.codes, weight.scales) if t is not None and not t.is_inference())
    if weight not in _dequantized or _dequantized[weight][0] != writes:
        _dequantized[weight] = writes, {}
    by_format = _dequantized[weight][1]
    if input_format not in by_format:
        by_format[input_format] = weight.dequantized(input_format)
    return by_format[input_format]
