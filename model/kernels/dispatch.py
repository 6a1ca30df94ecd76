"""The one place that chooses between a kernel and its reference."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, ParamSpec, TypeVar, cast

from torch import Tensor

from cutlass_plans.runtime.launch import device_arch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)  # see `comparison.py`


class Operation(Generic[Arguments, Result]):
    """Runs `kernel` if its first argument is on a GPU, else the plain PyTorch `reference` of the same result."""

    def __init__(
        self, reference: Callable[Arguments, Result], kernel: Callable[Arguments, Result], is_triton: bool
    ) -> None:
        self.reference, self.kernel, self.is_triton = reference, kernel, is_triton

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        first: Any = arguments[0]
        if intercept := interceptor.get():
            return cast(Result, intercept(self, arguments, keywords))
        return (self.kernel if first.is_cuda else self.reference)(*arguments, **keywords)


def with_reference(
    reference: Callable[Arguments, Result], is_triton: bool = True
) -> Callable[[Callable[Arguments, Result]], Operation[Arguments, Result]]:
    """Decorates the function that launches a kernel, which is Triton's or CUDA C++."""
    return lambda kernel: Operation(reference, kernel, is_triton)


def arch_of(tensor: Tensor) -> str:
    """The target whose kernels take `tensor`. On the CPU, where Triton's interpreter may run them, it is Hopper."""
    return _device_arch(tensor.get_device()) if tensor.is_cuda else "sm_90a"


_device_arch = cache(device_arch)
