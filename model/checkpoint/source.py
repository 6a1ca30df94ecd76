"""Where a checkpoint's tensors come from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..errors import CheckpointError

# By safetensors' names. A tensor of any other type matters only if the model needs it.
DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64,
}  # fmt: skip


class Header(NamedTuple):
    dtype: torch.dtype | str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if isinstance(self.dtype, torch.dtype) else 0

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


class TensorSource(Protocol):
    @property
    def headers(self) -> Mapping[str, Header]: ...

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """A new tensor, which the caller may overwrite."""


@dataclass(frozen=True)
class HeadersOnly:
    """Tensors that were not fetched. With no headers either, nothing is known of them."""

    headers: Mapping[str, Header]

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        raise CheckpointError(f"{name} cannot be read: the checkpoint was opened without its weights")
