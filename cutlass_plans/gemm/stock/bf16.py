"""CUTLASS's BF16 kernel for Hopper, a candidate for many tokens."""

import torch
from torch import Tensor

from ...weights.packing import Form, PackedWeight
from .kernel import StockKernel
from .library import Problem, load_library

KERNEL = StockKernel("bf16", "sm_90a", (128, 256, 64), cluster=2)


def fits(form: Form, out_dtype: torch.dtype) -> bool:
    """Its epilogue has no gate, and stores BF16 by TMA, in rows of whole 16 bytes."""
    plain = form.encoding.format == "bf16" and not form.gate and not form.experts
    return plain and out_dtype == torch.bfloat16 and form.out_features % 8 == 0 and form.in_features % 8 == 0


def problem(x: Tensor, weight: PackedWeight, out: Tensor, accumulate: bool = False) -> Problem:
    epilogue = {"column_scale": weight.column_scale, "bias": weight.bias}
    result = Problem.of(x, weight.codes, out, weight.form.in_features, accumulate, **epilogue)
    # Blocks that run together then cover a square patch, and find each other's operands in L2. CUTLASS pads the
    # grid to whole patches, which only pays with many tiles each way.
    result.swizzle = 8 if min(out.shape) >= 4096 else 1
    return result


class StockLaunch:
    def __init__(self, accumulate: bool, device: int) -> None:
        self._accumulate, self._device, self._library = accumulate, device, load_library(KERNEL)
        self._library.prepare(device)

    def __call__(self, x: Tensor, weight: PackedWeight, out: Tensor, offsets: Tensor | None, dependent: bool) -> None:
        self._library.launch(problem(x, weight, out, self._accumulate), self._device, dependent)
