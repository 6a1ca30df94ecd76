"""Moves small arrays between the host and the device without stalling the stream that computes."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


class Link:
    """The engine's own streams, whichever thread or stream its callers are on. On the CPU there is nothing to move."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self._callers: deque[torch.cuda.Event] = deque()
        if self.on_gpu:
            self._compute, self._copy = torch.cuda.Stream(device), torch.cuda.Stream(device)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._compute if self.on_gpu else None):
            yield

    def mark_caller(self) -> None:
        """Notes what the caller has queued, such as a tensor that a logits processor reads. Any thread may call it."""
        if self.on_gpu:
            self._callers.append(torch.cuda.current_stream(self.device).record_event())

    def follow_callers(self) -> None:
        """Orders later work after those marks. Only a step may: its stream could be in the middle of a capture."""
        while self._callers:
            self._compute.wait_event(self._callers.popleft())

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

    def mark(self) -> "torch.cuda.Event | None":
        return self._compute.record_event() if self.on_gpu else None

    def drain(self) -> None:
        if self.on_gpu:
            self._compute.synchronize()
