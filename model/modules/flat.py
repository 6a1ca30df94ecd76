"""A projection as integer tensors and one string: what a PyTorch operator can be given, and a `state_dict` can hold."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cutlass_plans.weights import LAYOUT_VERSION, Encoding, Form, Gate, PackedWeight

from ..kernels.inputs import InputForm
from ..layers.gemm import Gemm
from ..layers.projection import Projection

VERSION = f"1.{LAYOUT_VERSION}"  # of this file's spelling, and of the packed tensors
OPERANDS = ("codes", "scales", "column_scale", "bias", "order", "input_scale")  # of each GEMM

# Floats are kept as integers, which `module.half()` and its like leave alone.
_AS_INTEGER = {torch.bfloat16: torch.int16, torch.float32: torch.int32}


def flatten(projection: Projection) -> tuple[list[Tensor | None], str]:
    """Views of the tensors, and the layout that says what they mean. Saved state_dicts fix the layout's keys."""
    gemms = [
        {
            "encoding": gemm.weight.form.encoding[: 4 if gemm.weight.form.encoding.for_fp8 else 3],  # as released
            "members": gemm.shards,
            "fp4_inputs": gemm.input.fp4,
            "block_scaled": gemm.weight.form.block_scaled,
        }
        for gemm in projection.gemms
    ]
    sizes = {"in_features": projection.in_features, "widths": projection.widths}
    layout = json.dumps({"version": VERSION, **sizes, "gate": projection.gate, "products": gemms})
    return [
        t if t is None or t.dtype not in _AS_INTEGER else t.view(_AS_INTEGER[t.dtype]) for t in projection.tensors
    ], layout


def unflatten(operands: Sequence[Tensor | None], layout: str, deterministic: bool) -> Projection:
    parsed, gemms = _parsed(layout), []
    gate = parsed["gate"] and Gate(*parsed["gate"])
    for index, (gemm, width) in enumerate(zip(parsed["products"], _gemm_widths(layout), strict=True)):
        own: Sequence[Any] = operands[index * len(OPERANDS) : (index + 1) * len(OPERANDS)]
        codes, scales, column_scale, bias, order, input_scale = own
        column_scale, bias, input_scale = (
            t if t is None else t.view(torch.float32) for t in (column_scale, bias, input_scale)
        )
        fused, block_scaled = gate if _is_fused(layout) else None, gemm["block_scaled"]
        form = Form(Encoding(*gemm["encoding"]), parsed["in_features"], width, fused, block_scaled=block_scaled)
        codes = codes.view(torch.bfloat16) if form.encoding.format == "bf16" else codes
        weight = PackedWeight(form, codes, scales, column_scale, bias)
        input = InputForm(order, gemm["fp4_inputs"], input_scale, block_scaled)
        gemms.append(Gemm(weight, input, tuple(gemm["members"])))
    return Projection(tuple(gemms), tuple(parsed["widths"]), gate, deterministic)


def result_widths(layout: str) -> list[int]:
    """One for a gated pair, else one for each GEMM."""
    return _parsed(layout)["widths"][:1] if _parsed(layout)["gate"] else _gemm_widths(layout)


def _gemm_widths(layout: str) -> list[int]:
    widths, gemms = _parsed(layout)["widths"], _parsed(layout)["products"]
    return widths[:1] if _is_fused(layout) else [sum(widths[member] for member in p["members"]) for p in gemms]


def _is_fused(layout: str) -> bool:
    return _parsed(layout)["gate"] is not None and len(_parsed(layout)["products"]) == 1


_parsed = lru_cache(maxsize=1024)(json.loads)
