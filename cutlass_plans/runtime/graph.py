"""CUDA graphs that are built node by node from our launches.

While any stream is being captured, CUDA refuses every thread's `cudaDeviceSynchronize`, and torch refuses their random
numbers. So our kernels become nodes directly. Only what others launch is captured, one call at a time.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from cuda.bindings import driver
from torch.utils._python_dispatch import TorchDispatchMode

from .launch import Grid, checked, on_device, recording

Result = TypeVar("Result")

_BUILDING = "building a graph"


class Graph:
    """A chain of launches on one device."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._nodes: Any = checked(driver.cuGraphCreate(0), _BUILDING)
        self._last: list[Any] = []  # the newest node, if there is one
        self._last_is_kernel = False
        self._executable: Any = None

    @classmethod
    def record(cls, index: int, work: Callable[[], Result]) -> tuple["Graph", Result]:
        """Calls `work`, whose launches on this thread join the graph and do not run."""
        with on_device(index):
            graph = cls(index)
            try:
                recording.graph = graph
                with _TorchKernels(graph):
                    result = work()
                graph._executable = checked(driver.cuGraphInstantiate(graph._nodes, 0), _BUILDING)
            finally:
                recording.graph = None
                driver.cuGraphDestroy(graph._nodes)
        weakref.finalize(graph, driver.cuGraphExecDestroy, graph._executable).atexit = False
        return graph, result

    def replay(self) -> None:
        """On torch's current stream."""
        with on_device(self._index):
            checked(driver.cuGraphLaunch(self._executable, self._stream), "launching a graph")

    def add_kernel(
        self, function: Any, grid: Grid, block: tuple[int, int], parameters: int, cluster: int, dependent: bool
    ) -> None:
        """`block` is the threads and the bytes of shared memory. The driver copies what `parameters` points to."""
        launch = driver.CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.kernelParams = function, parameters
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = grid
        launch.blockDimX, launch.sharedMemBytes = block
        launch.blockDimY = launch.blockDimZ = 1
        node = checked(driver.cuGraphAddKernelNode(self._nodes, None, 0, launch), _BUILDING)
        if cluster > 1:
            value = driver.CUkernelNodeAttrValue()
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = cluster, 1, 1
            attribute = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            checked(driver.cuGraphKernelNodeSetAttribute(node, attribute, value), _BUILDING)
        self._append(node, dependent and self._last_is_kernel)
        self._last_is_kernel = True

    def add_captured(self, launch: Callable[[], Result]) -> Result:
        """Adds what a library launches on torch's current stream."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuStreamBeginCapture(self._stream, relaxed), _BUILDING)
        try:
            result = launch()
        finally:
            ended = driver.cuStreamEndCapture(self._stream)
        child = checked(ended, _BUILDING)
        self._append(checked(driver.cuGraphAddChildGraphNode(self._nodes, None, 0, child), _BUILDING), False)
        self._last_is_kernel = False
        driver.cuGraphDestroy(child)
        return result

    @property
    def _stream(self) -> Any:
        return driver.CUstream(torch._C._cuda_getCurrentRawStream(self._index))

    def _append(self, node: Any, dependent: bool) -> None:
        if self._last:
            edge = driver.CUgraphEdgeData()
            if dependent:  # PDL
                edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            checked(driver.cuGraphAddDependencies(self._nodes, self._last, [node], [edge], 1), _BUILDING)
        self._last = [node]


class _TorchKernels(TorchDispatchMode):
    """Captures the few operators that launch something, such as the copy that aligns rows of an odd width."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator.is_view or "empty" in operator.__name__:
            return operator(*arguments, **keywords or {})
        return self._graph.add_captured(lambda: operator(*arguments, **keywords or {}))
