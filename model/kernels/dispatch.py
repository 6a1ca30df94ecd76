"""The one place that chooses between a kernel and its definition."""

from collections.abc import Callable
from functools import cache
from typing import Any, Generic, ParamSpec, TypeVar

from torch import Tensor

from cutlass_plans.binaries.triton_kernel import is_interpreted
from cutlass_plans.launch import device_arch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Operation(Generic[Arguments, Result]):
    """Runs `kernel` if its first argument is on a GPU, else the plain PyTorch `definition` of the same result."""

    def __init__(
        self, definition: Callable[Arguments, Result], kernel: Callable[Arguments, Result], interpretable: bool
    ) -> None:
        self.definition, self.kernel, self._interpretable = definition, kernel, interpretable

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        first: Any = arguments[0]
        launches = first.is_cuda or (self._interpretable and is_interpreted())
        return (self.kernel if launches else self.definition)(*arguments, **keywords)


def defined_by(
    definition: Callable[Arguments, Result], interpretable: bool = True
) -> Callable[[Callable[Arguments, Result]], Operation[Arguments, Result]]:
    """Decorates the function that launches a kernel. Only Triton's kernels can be interpreted."""
    return lambda kernel: Operation(definition, kernel, interpretable)


def arch_of(tensor: Tensor) -> str:
    """The target whose kernels take `tensor`. The interpreter stands in for Hopper."""
    return _device_arch(tensor.get_device()) if tensor.is_cuda else "sm_90a"


_device_arch = cache(device_arch)
