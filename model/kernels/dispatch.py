"""The one place that chooses between a kernel and its definition."""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from cutlass_plans.binaries.triton_kernel import is_interpreted

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Operation(Generic[Arguments, Result]):
    """Runs `kernel` if its first argument is on a GPU, else the plain PyTorch `definition` of the same result."""

    def __init__(self, definition: Callable[Arguments, Result], kernel: Callable[Arguments, Result]) -> None:
        self.definition, self.kernel = definition, kernel

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        first: Any = arguments[0]
        return (self.kernel if first.is_cuda or is_interpreted() else self.definition)(*arguments, **keywords)


def defined_by(
    definition: Callable[Arguments, Result],
) -> Callable[[Callable[Arguments, Result]], Operation[Arguments, Result]]:
    """Decorates the function that launches a kernel."""
    return lambda kernel: Operation(definition, kernel)
