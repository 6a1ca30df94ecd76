"""Runs operations' kernels beside their references, to find a binary that its compiler got wrong."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cutlass_plans.gemm import QuantizedInput
from cutlass_plans.runtime import Kernel, TritonKernel
from cutlass_plans.runtime.trial import Failure, put_on_trial

from .dispatch import Operation, interceptor

TOLERANCE = 0.05  # of a tensor's norm. Rounding stays far below it, and a miscompiled kernel is far above it.
_MOST_BYTES = 48 << 20  # of a call's tensors. A larger call takes long on the CPU, and repeats a smaller one.


class Mismatch(Exception):
    def __init__(self, operation: Operation[..., Any], error: float) -> None:
        super().__init__(f"its relative error is {error:.2g}, where {TOLERANCE} is allowed")
        self.operation = operation


def try_kernels(kernels: Sequence[Kernel], device: torch.device, exercise: Callable[[], object]) -> None:
    """Raises a PlanError if one of these binaries is wrong on the GPU. `exercise` must launch them all."""

    def check(_: list[Kernel]) -> Failure | None:
        try:
            with compared():
                exercise()
        except Mismatch as mismatch:
            operation = mismatch.operation
            suspects = [each for each in kernels if isinstance(each, TritonKernel) == operation.is_triton]
            return Failure(f"The kernel of {operation.kernel.__name__}", suspects, str(mismatch))
        return None

    put_on_trial(kernels, device.index, check)


def sample(rows: int, width: int, device: torch.device) -> Tensor:
    """BF16 values between -1 and 1 with no pattern, which draw on no generator of the caller's."""
    return torch.arange(rows * width, dtype=torch.float64).square().sin().bfloat16().view(rows, width).to(device)


@contextmanager
def compared() -> Iterator[None]:
    """Inside, an operation's first call with each set of shapes raises a Mismatch if its reference disagrees."""
    seen: set[Hashable] = set()

    def compare(operation: Operation[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = (arguments, tuple(keywords.values()))
        shapes = (operation, *map(_shape, _leaves(given)))
        if shapes in seen or sum(tensor.nbytes for tensor in _tensors(given)) > _MOST_BYTES:
            return operation.kernel(*arguments, **keywords)
        seen.add(shapes)
        copies = _mapped(given, lambda tensor: tensor.to("cpu", copy=True))
        with _intercepting(None):
            expected = operation.reference(*copies[0], **dict(zip(keywords, copies[1], strict=True)))
        result = operation.kernel(*arguments, **keywords)
        # The arguments are compared too, since kernels write to pages, states and hidden states in place.
        errors = [*map(_error, map(_typed, _tensors(given)), map(_typed, _tensors(copies)))]
        errors += map(_error, _tensors(_numbers(result)), _tensors(_numbers(expected)))
        if max(errors) > TOLERANCE:
            raise Mismatch(operation, max(errors))
        return result

    with _intercepting(compare):
        yield


@contextmanager
def _intercepting(intercept: Callable[..., Any] | None) -> Iterator[None]:
    token = interceptor.set(intercept)
    try:
        yield
    finally:
        interceptor.reset(token)


def _error(found: Tensor, expected: Tensor) -> float:
    found = found.cpu()
    if found.dtype == torch.float8_e4m3fn:
        found, expected = found.float(), expected.float()
    if torch.equal(found, expected):
        return 0.0
    if found.dtype == torch.uint8:  # FP4 codes and scales, of which a few may round the other way
        return float((found != expected).float().mean())
    if not found.is_floating_point():
        return 1.0
    finite = expected.isfinite()
    if not torch.equal(found.isfinite(), finite):
        return math.inf
    found, expected = (each.where(finite, 0).double() for each in (found, expected))
    return float(torch.dist(found, expected) / expected.norm().clamp(min=1e-30))


def _numbers(result: Any) -> Any:
    """FP8 codes are compared as numbers: when a row's largest value rounds the other way, many of them move a step."""
    is_fp8 = isinstance(result, QuantizedInput) and result.format == "fp8"
    return result._replace(codes=result.codes.view(torch.float8_e4m3fn)) if is_fp8 else result


def _typed(argument: Tensor) -> Tensor:
    """A recurrent state is passed as bytes. Its values are float32, or pairs of BF16 that read as their second one."""
    return argument.view(torch.float32) if argument.dtype == torch.uint8 else argument


def _shape(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf


def _tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in _leaves(value) if isinstance(leaf, Tensor))


def _leaves(value: Any) -> Iterator[Any]:
    """Floats are left out: one, such as a layer's scale, never decides which binaries a call launches."""
    if isinstance(value, tuple) or dataclasses.is_dataclass(value):
        for part in value if isinstance(value, tuple) else _fields(value).values():
            if not isinstance(part, float):
                yield from _leaves(part)
    else:
        yield value


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if not any(True for _ in _tensors(value)):
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(_mapped(part, change) for part in value)
    return dataclasses.replace(value, **{name: _mapped(part, change) for name, part in _fields(value).items()})


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
