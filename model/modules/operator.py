"""`torch.ops.mirgemm.project`, the operator under the public modules. It is what `torch.compile` sees of them."""

from collections.abc import Sequence
from functools import partial
from typing import NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from cutlass_plans import quantize_input

from ..kernels.comparison import try_kernels
from ..kernels.dispatch import arch_of
from ..kernels.rows import Norm
from ..layers.projection import Projection
from .flat import result_widths, unflatten
from .trial import exercises

# The modules' own projections. While one lives, so do the tensors at its addresses.
_known: WeakValueDictionary[tuple[object, ...], Projection] = WeakValueDictionary()
# Those whose Triton kernels have passed their trial, by their id and whether they had a norm.
_tried: WeakValueDictionary[tuple[int, bool], Projection] = WeakValueDictionary()


def projection_of(operands: Sequence[Tensor | None], layout: str, deterministic: bool) -> Projection:
    key = (layout, deterministic, *(operand if operand is None else operand.data_ptr() for operand in operands))
    return _known.get(key) or _known.setdefault(key, unflatten(operands, layout, deterministic))


def project(projection: Projection, x: Tensor, norm_weight: Tensor | None, eps: float) -> list[Tensor]:
    """For x of [tokens, K] in any float type: a gated pair's result, or each GEMM's, in that type."""
    if x.is_cuda and (call := (id(projection), norm_weight is not None)) not in _tried:
        for kernels, exercise in exercises(projection, norm_weight is not None, arch_of(x)):
            try_kernels(kernels, x.device, partial(exercise, x.device))
        _tried[call] = projection
    norm = None
    if norm_weight is not None:
        weight = norm_weight.float().contiguous()
        norm = Norm(weight.clone() if weight.data_ptr() % 16 else weight, eps, constant=False)
    given = x.dtype
    x, dtype = (x, given) if given == torch.bfloat16 else (x.bfloat16(), torch.float32)
    # This quantizer, unlike the model's, is in a bundle of `Shape`s.
    rows = quantize_input(x) if norm is None and projection.takes_plain_fp8(len(x)) else x
    results = [projection(rows, norm, dtype=dtype)] if projection.gate else projection.launch(rows, norm, dtype)
    return results if given == dtype else [result.to(given) for result in results]


def _project(
    x: Tensor,
    operands: Sequence[Tensor | None],
    layout: str,
    norm_weight: Tensor | None,
    eps: float,
    deterministic: bool,
) -> list[Tensor]:
    return project(projection_of(operands, layout, deterministic), x, norm_weight, eps)


def _shapes(x: Tensor, operands: Sequence[Tensor | None], layout: str, *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape[0], width) for width in result_widths(layout)]


def _no_gradient(*_: object) -> NoReturn:
    raise RuntimeError("mirgemm's layers are for inference, and have no gradient")


_library = torch.library.Library("mirgemm", "DEF")
_library.define(
    "project(Tensor x, Tensor?[] operands, str layout, Tensor? norm_weight, float eps, bool deterministic) -> Tensor[]"
)
_library.impl("project", _project, "CompositeExplicitAutograd")
torch.library.register_fake("mirgemm::project", _shapes, lib=_library)
torch.library.register_autograd("mirgemm::project", _no_gradient, lib=_library)
