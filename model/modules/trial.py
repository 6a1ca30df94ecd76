"""The trial of the Triton kernels that a module launches around its GEMMs, which have their own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from cutlass_plans.runtime import Kernel
from cutlass_plans.weights import Gate

from ..kernels.comparison import sample
from ..kernels.inputs import InputForm, fp8_input_kernel, input_kernel, prepare, prepare_fp8, quantize
from ..kernels.rows import Norm, activate, activate_kernels
from ..layers.projection import Projection

_TOKENS = 3
_INPUT_SCALE = 1 / 448  # suits the sample, which a calibrated scale might round to zeros

Exercise = Callable[[torch.device], None]


def exercises(projection: Projection, normed: bool, arch: str) -> Iterator[tuple[list[Kernel], Exercise]]:
    """The binaries that calls with or without a norm can launch, and what launches them on small operands."""
    width = projection.in_features
    # Such a projection's input comes from `quantize_input`, which has its own trial.
    plain_fp8 = not normed and all(g.input.is_plain and g.weight.form.encoding.for_fp8 for g in projection.gemms)
    for gemm in projection.gemms:
        form, order = gemm.input, gemm.input.order is not None
        if gemm.weight.form.encoding.for_fp8 and not plain_fp8:
            kernel = fp8_input_kernel(width, arch, norm=normed, order=order)
            yield [kernel], partial(_prepare, prepare_fp8, width, normed, form)
        if normed or not form.is_plain:
            kernel = input_kernel(width, arch, norm=normed, order=order, fp4=form.fp4, codes=form.codes)
            yield [kernel], partial(_prepare, quantize if form.codes else prepare, width, normed, form)
    if projection.gate and len(projection.gemms) > 1:
        yield activate_kernels(arch), _activate


def _prepare(operation: Callable[..., object], width: int, normed: bool, form: InputForm, device: torch.device) -> None:
    x = sample(_TOKENS, width, device)
    scale = None if form.scale is None else torch.full_like(form.scale, _INPUT_SCALE)
    operation(x, Norm(1 + x[0].float() / 2, 0.1, constant=False) if normed else None, replace(form, scale=scale))


def _activate(device: torch.device) -> None:
    gate, up = 4 * sample(2 * _TOKENS, 1100, device).float().view(2, _TOKENS, -1)
    for dtype in torch.bfloat16, torch.float32:
        activate(gate, up, Gate.clamped(3), dtype)
        activate(gate, up, Gate.GELU, dtype)
