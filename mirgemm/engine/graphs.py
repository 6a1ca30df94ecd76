"""Steps as CUDA graphs: one for each shape, built when that shape first occurs, or ahead of that."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from cutlass_plans.runtime.graph import Graph


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._graphs: dict[Hashable, tuple[Graph, Any]] = {}
        # Graphs never run at once, so their activations share one pool of torch's allocator. `torch.cuda.MemPool` is
        # the public form of these calls, but freeing one aborts the process while any thread allocates from another.
        self._pool, self._pool_uses = torch.cuda.graph_pool_handle(), 0

    def __contains__(self, shape: Hashable) -> bool:
        return shape in self._graphs

    def run(self, shape: Hashable, step: Callable[[], Any]) -> Any:
        """`step` must read and write the same memory every time that it is given with this `shape`."""
        if known := self._graphs.get(shape):
            known[0].replay()
            return known[1]
        result = step()  # keeps the GPU busy during the recording
        self.record(shape, step)
        return result

    def record(self, shape: Hashable, step: Callable[[], Any]) -> None:
        """Runs nothing."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, self._pool)
        self._pool_uses += 1
        try:
            self._graphs[shape] = Graph.record(self._index, step)
        finally:
            torch._C._cuda_endAllocateToPool(self._index, self._pool)

    def close(self) -> None:
        self._graphs.clear()
        for _ in range(self._pool_uses):
            torch._C._cuda_releasePool(self._index, self._pool)
        self._pool_uses = 0
