"""No binary serves a caller before it has matched its reference on that GPU, in this process.

A checksum shows that a binary is the one that was built, not that the compiler built it right.
"""

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from cuda.bindings import driver

from ..errors import PlanError
from .kernel import Binary, Kernel
from .launch import checked, on_device
from .store import discard, fetch

# These have passed the self-test on a card, and pyproject.toml lets pip take no others.
TRIED_TOOLCHAINS = {"nvcc": ("13.0.88", "13.2.86", "13.5.37"), "Triton": ("3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0")}


class Failure(NamedTuple):
    name: str  # of the kernel, or of the operation whose kernels failed
    suspects: list[Kernel]
    how: str


Check = Callable[[list[Kernel]], Failure | None]

_passed: set[tuple[Binary, int]] = set()


def put_on_trial(kernels: Iterable[Kernel], device: int, check: Check) -> None:
    """Raises a PlanError unless the binaries pass `check`, or have passed before."""
    binaries = {kernel: binary for kernel in kernels if (binary := fetch(kernel), device) not in _passed}
    if not binaries:
        return
    # A new thread has none of the caller's autocast, default device, stream or graph capture.
    with ThreadPoolExecutor(1, "mirgemm-trial") as thread:
        failure = thread.submit(contextvars.copy_context().run, _run, check, list(binaries), device).result()
    if failure:
        toolchains = " or ".join(sorted({fetch(kernel).toolchain for kernel in failure.suspects}))
        tried = "; ".join(f"{name} {', '.join(versions)}" for name, versions in TRIED_TOOLCHAINS.items())
        raise PlanError(
            f"{failure.name}, as compiled by {toolchains}, is wrong on cuda:{device}: {failure.how}. "
            f"Install a compiler that is known to work ({tried}), leave Python, and run: {discard(failure.suspects)}"
        )
    _passed.update((binary, device) for binary in binaries.values())


def _run(check: Check, kernels: list[Kernel], device: int) -> Failure | None:
    with on_device(device):
        # While any thread captures a graph, CUDA lets another one allocate and synchronize only in this mode.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuThreadExchangeStreamCaptureMode(relaxed), "starting a trial")
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        return check(kernels)
