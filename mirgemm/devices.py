"""Which device an `LLM` runs on, and what it says when that cannot serve."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_log = logging.getLogger("mirgemm")


class OutOfMemory(ValueError):
    """The settings leave too little memory. It is no one request's fault."""


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else _fall_back_to_cpu()
    try:
        device = torch.device(name.lower() if isinstance(name, str) else name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {str(name)!r}, but {_why_no_gpu()}.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {str(name)!r}, but the last GPU is cuda:{torch.cuda.device_count() - 1}.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


@cache
def _fall_back_to_cpu() -> str:
    _log.warning("Running on the CPU, which is slow: %s.", _why_no_gpu())
    return "cpu"


def _why_no_gpu() -> str:
    return "torch finds no NVIDIA GPU" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"


@contextmanager
def explaining_memory(device: torch.device, purpose: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        ours = torch.cuda.memory_reserved(device) / 2**30
        traceback.clear_frames(error.__traceback__)  # or the error would keep all that was allocated
        raise OutOfMemory(
            f"{device} ran out of memory for {purpose}: of its {total:.1f} GiB, this process had {ours:.1f} and "
            f"{free:.1f} were free. {remedy}"
        ) from None
