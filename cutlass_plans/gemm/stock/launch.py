"""Launches a stock kernel for a plan."""

from torch import Tensor

from ...weights.packing import PackedWeight
from ..spec import Input, QuantizedInput
from .arguments import Problem
from .kernel import StockKernel
from .library import load_library


class StockLaunch:
    def __init__(self, kernel: StockKernel, accumulate: bool, device: int) -> None:
        self._accumulate, self._device, self._library = accumulate, device, load_library(kernel)
        self._library.prepare(device)

    def __call__(self, x: Input, weight: PackedWeight, out: Tensor, offsets: Tensor | None, dependent: bool) -> None:
        self._library.launch(problem(x, weight, out, self._accumulate), self._device, dependent)


def problem(x: Input, weight: PackedWeight, out: Tensor, accumulate: bool = False) -> Problem:
    values, scales = (x.codes, x.scales) if isinstance(x, QuantizedInput) else (x, None)
    if any(tensor.stride(1) != 1 or tensor.data_ptr() % 16 for tensor in (values, weight.codes, out)):
        raise ValueError("a stock kernel needs operands with contiguous rows, aligned to 16 bytes")
    pointers = {
        "x": values, "x_scales": scales, "weight": weight.codes, "weight_scales": weight.scales,
        "column_scale": weight.column_scale, "bias": weight.bias, "residual": out if accumulate else None, "out": out,
    }  # fmt: skip
    per_element = 2 if weight.form.block_scaled else 1  # CUTLASS counts FP4 codes, and torch the bytes of two
    return Problem(
        **{name: tensor.data_ptr() for name, tensor in pointers.items() if tensor is not None},
        x_stride=values.stride(0) * per_element,
        weight_stride=weight.codes.stride(0) * per_element,
        residual_stride=out.stride(0),
        out_stride=out.stride(0),
        tokens=len(out),
        out_features=out.shape[1],
        in_features=weight.form.in_features,
        # Swizzled blocks that run together cover a square patch, and find each other's operands in L2. CUTLASS pads
        # the grid to whole patches, which only pays with many tiles each way. That was measured for BF16 alone.
        swizzle=8 if scales is None and min(out.shape) >= 4096 else 1,
    )
