"""Reads safetensors files. The library maps a file, and a copy from mapped pages to a GPU is several times slower."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError
from .files import MAX_JSON_BYTES, parse_object
from .source import DTYPES, Header

_PIECE_BYTES = 4 << 20
_THREADS = 8


class _Place(NamedTuple):
    file: Path
    offset: int


class Shards:
    """A `TensorSource`. A tensor that is in several files is read from the one that `index` names."""

    def __init__(self, folder: Path, files: Sequence[str], index: Mapping[str, str]) -> None:
        self.headers: dict[str, Header] = {}
        self._places: dict[str, _Place] = {}
        for file in files:
            for name, header, offset in _entries(folder / file):
                if name in self.headers and name not in index:
                    raise CheckpointError(f"{name} is in {self._places[name].file} and in {file}; expected one copy")
                if name not in self.headers or index[name] == file:
                    self.headers[name], self._places[name] = header, _Place(folder / file, offset)

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        header, (file, offset) = self.headers[name], self._places[name]
        assert isinstance(header.dtype, torch.dtype)
        data = torch.empty(header.nbytes, dtype=torch.uint8, device=device)
        try:
            with open(file, "rb", buffering=0) as stream:
                (_upload if data.is_cuda else _fill)(data, stream.fileno(), offset)
        except OSError as error:
            raise CheckpointError(f"{name} cannot be read from {file}: {error}") from None
        return data.view(header.dtype).view(header.shape)


def _fill(data: Tensor, descriptor: int, offset: int) -> Tensor:
    rest = data.numpy().data
    while rest:
        if not (count := os.preadv(descriptor, [rest], offset)):
            raise OSError("the file ends early")
        rest, offset = rest[count:], offset + count
    return data


def _upload(data: Tensor, descriptor: int, offset: int) -> None:
    """Threads read pieces into pinned memory, which torch reuses as soon as a piece's copy has finished."""

    def staged(start: int) -> Tensor:
        with torch.cuda.device(data.device):
            piece = torch.empty(min(_PIECE_BYTES, len(data) - start), dtype=torch.uint8, device="cpu", pin_memory=True)
        return _fill(piece, descriptor, offset + start)

    starts = range(0, len(data), _PIECE_BYTES)
    for start, piece in zip(starts, (_pool().map if len(starts) > 1 else map)(staged, starts), strict=True):
        data[start : start + len(piece)].copy_(piece, non_blocking=True)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "mirgemm-read")


def _entries(file: Path) -> Iterator[tuple[str, Header, int]]:
    """A file is the length of its header in 8 bytes, that header in JSON, and the tensors' bytes."""
    try:
        with open(file, "rb") as stream:
            size, start = os.fstat(stream.fileno()).st_size, stream.read(8)
            if start == b"version ":
                raise CheckpointError(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
            length = int.from_bytes(start, "little")
            if not 0 < length <= min(size - 8, MAX_JSON_BYTES):
                raise CheckpointError(f"{file} is cut short, or is not a safetensors file")
            entries = parse_object(stream.read(length), f"the header of {file}")
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror}") from None
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(first), int(end)]} if all(
                type(number) is int and number >= 0 for number in (*shape, first, end - first)
            ):
                header = Header(DTYPES.get(dtype, dtype), tuple(shape))
            case _:
                raise CheckpointError(f"{file}: the entry of {name} is {entry!r:.200}; expected a tensor's")
        if dtype in DTYPES and header.nbytes != end - first:
            raise CheckpointError(f"{file}: {name} is {header}, but has {end - first} bytes")
        if 8 + length + end > size:
            raise CheckpointError(f"{file} is cut short: it has {size} bytes, and {name} ends at {8 + length + end}")
        yield name, header, 8 + length + first
