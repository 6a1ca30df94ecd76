"""Loads binaries into a device's primary context and launches them on torch's current stream, through cuda-python."""

import ctypes
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from cuda.bindings import driver

from ..errors import PlanError
from .kernel import Binary, Kernel
from .store import fetch, fetch_all
from .targets import ARCHS, TARGETS, warn_if_never_run

Grid = tuple[int, int, int]


def device_arch(device: torch.device | str | int) -> str:
    properties = torch.cuda.get_device_properties(device)
    if (properties.major, properties.minor) not in ARCHS:
        supported = "; ".join(target.cards for target in TARGETS.values())
        raise PlanError(
            f"{properties.name} is sm_{properties.major}{properties.minor}; the supported GPUs are Hopper and "
            f"Blackwell ({supported})"
        )
    warn_if_never_run(ARCHS[properties.major, properties.minor])
    return ARCHS[properties.major, properties.minor]


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a cuda-python call, which returns its status first."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise PlanError(f"the CUDA driver gave {result[0].name} while {doing}")
    return result[-1]


@cache
def _primary_context(index: int) -> Any:
    torch.cuda.init()
    checked(driver.cuInit(0), "starting")
    device = checked(driver.cuDeviceGet(index), f"opening cuda:{index}")
    return checked(driver.cuDevicePrimaryCtxRetain(device), f"opening cuda:{index}")


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """The calling thread may have another device's context, or none yet."""
    checked(driver.cuCtxPushCurrent(_primary_context(index)), f"entering cuda:{index}")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class _Recording(threading.local):
    graph: Any = None  # the `Graph` that this thread's launches join, in place of running


recording = _Recording()


class Function:
    """A loaded kernel. `signature` has the ctypes type of each parameter."""

    def __init__(self, binary: Binary, index: int, signature: Sequence[type], more_shared_bytes: int = 0) -> None:
        self.name, self._index, self._context = binary.entry, index, _primary_context(index)
        self._block = binary.threads, binary.shared_bytes + more_shared_bytes
        loading = f"loading {self.name}"
        with on_device(index):
            module = checked(driver.cuModuleLoadData(binary.image), loading)
            self._handle = checked(driver.cuModuleGetFunction(module, binary.entry.encode()), loading)
            attributes = driver.CUfunction_attribute
            for attribute, value in (
                (attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self._block[1]),
                # Kernels that divide L1 and shared memory differently cannot overlap on a multiprocessor.
                (attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
                (attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
            ):
                checked(driver.cuFuncSetAttribute(self._handle, attribute, value), loading)

        # The arguments are written to one structure, and the driver gets a fixed array of pointers to its fields.
        fields = [(f"parameter{place}", kind) for place, kind in enumerate(signature)]
        padding = ("padding", ctypes.c_char * 64)  # the driver also reads what `alignas` adds to a C++ struct's end
        layout = type("Arguments", (ctypes.Structure,), {"_fields_": [*fields, padding]})
        self._arguments = layout()
        self._write = self._arguments.__init__
        starts = [ctypes.addressof(self._arguments) + getattr(layout, name).offset for name, _ in fields]
        self._pointers = (ctypes.c_void_p * len(starts))(*starts)
        self._parameters = ctypes.addressof(self._pointers)
        self._lock = threading.Lock()

    def launch(self, grid: Grid, *arguments: object, cluster: int = 1, dependent: bool = True) -> None:
        """With `dependent` the kernel is launched with PDL, and must follow its rules."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        config = _config(grid, self._block, cluster, dependent, stream)
        with self._lock:
            self._write(*arguments)
            if recording.graph:
                recording.graph.add_kernel(self._handle, grid, self._block, self._parameters, cluster, dependent)
                return
            driver.cuCtxPushCurrent(self._context)  # `on_device`, without a generator's microsecond
            result = driver.cuLaunchKernelEx(config, self._handle, self._parameters, 0)
            driver.cuCtxPopCurrent()
        if result[0]:
            checked(result, f"launching {self.name} on a grid of {grid}")


@lru_cache(maxsize=4096)
def _config(grid: Grid, block: tuple[int, int], cluster: int, dependent: bool, stream: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.sharedMemBytes = block
    config.blockDimY = config.blockDimZ = 1
    config.hStream = driver.CUstream(stream)
    overlap, clusters = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = int(dependent)
    clusters.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clusters.value.clusterDim.x, clusters.value.clusterDim.y, clusters.value.clusterDim.z = cluster, 1, 1
    attributes = [overlap, clusters] if cluster > 1 else [overlap]
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def load(kernel: Kernel, index: int, signature: Sequence[type], more_shared_bytes: int = 0) -> Function:
    return _loaded(fetch(kernel), index, signature, more_shared_bytes)


@cache
def _loaded(binary: Binary, index: int, signature: Sequence[type], more_shared_bytes: int) -> Function:
    return Function(binary, index, signature, more_shared_bytes)


def preload(kernels: Iterable[Kernel]) -> None:
    """Compiles what is missing, in parallel, so that no later call waits for a compiler."""
    fetch_all(list(kernels))
