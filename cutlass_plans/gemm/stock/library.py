"""Load a stock kernel's shared library, and call the entry points of gemm.cuh."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from functools import cache, partial

import torch

from ...errors import PlanError
from ...runtime.launch import on_device, recording
from ...runtime.store import fetch
from ...runtime.targets import warn_if_never_run
from .arguments import Problem, Resources
from .kernel import StockKernel


class Library:
    """Only `prepare` and `launch` need a GPU."""

    def __init__(self, kernel: StockKernel) -> None:
        self.kernel = kernel
        self._sm_counts: dict[int, int] = {}
        image = fetch(kernel).image
        try:
            # From memory, so that the bytes which run are the bytes whose checksum was right, and nothing is written.
            # The descriptor stays open: the loader would take a later library of the same path for this one.
            descriptor = os.memfd_create(kernel.name)
            with open(descriptor, "wb", closefd=False) as file:
                file.write(image)
            self._calls = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError as error:
            raise PlanError(f"Cannot load {kernel.name}: {error}. Compile it on a system no newer than this.") from None
        for function, parameters, result in (
            (self._calls.mirgemm_check, [POINTER(Problem)], c_char_p),
            (self._calls.mirgemm_prepare, [], c_char_p),
            (self._calls.mirgemm_launch, [POINTER(Problem), c_void_p], c_char_p),
            (self._calls.mirgemm_resources, [POINTER(Resources)], None),
            (self._calls.mirgemm_locate, [POINTER(Problem), c_int, c_int, POINTER(c_int64)], None),
        ):
            function.argtypes, function.restype = parameters, result  # type: ignore[assignment]

    def prepare(self, device: int) -> None:
        """Put the kernel on the device."""
        if device not in self._sm_counts:
            warn_if_never_run(self.kernel.arch)
            with on_device(device):
                self._raise_if(self._calls.mirgemm_prepare(), "load")
            self._sm_counts[device] = torch.cuda.get_device_properties(device).multi_processor_count

    def launch(self, problem: Problem, device: int, dependent: bool = True) -> None:
        """Launch on torch's current stream of the device."""
        if not problem.tokens:
            return
        self.prepare(device)
        problem.device, problem.sm_count, problem.dependent = device, self._sm_counts[device], dependent
        stream = torch._C._cuda_getCurrentRawStream(device)
        launch = partial(self._calls.mirgemm_launch, problem, stream)
        with on_device(device):
            self._raise_if(recording.graph.add_captured(launch) if recording.graph else launch(), "launch")

    def accepts(self, problem: Problem) -> bool:
        """Whether CUTLASS's `can_implement` does, with no workspace."""
        return self._calls.mirgemm_check(problem) is None

    def resources(self) -> Resources:
        resources = Resources()
        self._calls.mirgemm_resources(resources)
        return resources

    def locate(self, problem: Problem, row: int, k: int) -> list[int]:
        """The offsets, in elements, at which CUTLASS reads (row, k) of x, its scale, the weight and its scale."""
        offsets = (c_int64 * 4)()
        self._calls.mirgemm_locate(problem, row, k, offsets)
        return list(offsets)

    def _raise_if(self, cause: bytes | None, action: str) -> None:
        if cause:
            raise PlanError(f"Cannot {action} {self.kernel.name}: {cause.decode()}")


@cache
def load_library(kernel: StockKernel) -> Library:
    return Library(kernel)
