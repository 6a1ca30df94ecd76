"""The engine's own CUDA streams: one computes, and one uploads small arrays without stalling it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor


class Streams:
    """On the CPU there is nothing to move or to wait for."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        if self.on_gpu:
            self._compute, self._copy = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def computing(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._compute) if self.on_gpu else nullcontext()

    def follow_caller(self) -> None:
        """Orders later steps after what the calling thread has queued, such as a tensor that a processor reads."""
        if self.on_gpu:
            self._compute.wait_stream(torch.cuda.current_stream(self.device))

    def upload(self, values: np.ndarray) -> Tensor:
        """The copy runs beside the current step and is over on return, so the next step has nothing to wait for."""
        tensor = torch.from_numpy(values)
        if self.on_gpu:
            with torch.cuda.stream(self._copy):
                tensor = tensor.to(self.device)
        return self.borrow(tensor)

    def borrow(self, tensor: Tensor) -> Tensor:
        """Keeps the memory of another stream's tensor from being reused before the steps have finished with it."""
        if self.on_gpu:
            tensor.record_stream(self._compute)
        return tensor

    def mailbox(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Host memory that kernels write to directly. Keep it until they have finished."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.on_gpu)

    def mark(self) -> Callable[[], object]:
        """Returns what waits for all that has been launched so far."""
        return self._compute.record_event().synchronize if self.on_gpu else lambda: None

    def drain(self) -> None:
        """Waits for all that has been launched. It raises if the GPU can no longer be used."""
        self.mark()()
