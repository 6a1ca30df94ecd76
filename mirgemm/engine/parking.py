"""Takes the memory from under tensors, and gives it back. Every view of them stays valid, but addresses change."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Parking:
    """An interrupt or a lack of memory loses nothing: either call may be made again."""

    def __init__(self, zero_dropped: bool) -> None:
        self._zero_dropped = zero_dropped
        self._parked: dict[UntypedStorage, tuple[int, UntypedStorage | None]] = {}  # the size, and the host's copy

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Moves their values to the host."""
        for storage in _storages(tensors):
            if storage not in self._parked:
                size = storage.nbytes()
                self._parked[storage] = size, torch.UntypedStorage(size, device="cpu").copy_(storage)
            storage.resize_(0)

    def drop(self, tensors: Iterable[Tensor]) -> None:
        """Forgets their values, even if the host has them."""
        for storage in _storages(tensors):
            self._parked[storage] = self._parked.get(storage, (storage.nbytes(), None))[0], None
            storage.resize_(0)

    def restore(self) -> None:
        for storage, (size, copy) in list(self._parked.items()):
            storage.resize_(size)
            if copy is not None:
                storage.copy_(copy)
            elif self._zero_dropped:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
            del self._parked[storage]


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """On the CPU, one that NumPy has seen cannot be resized, and stays as it is."""
    storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
    return [storage for storage in storages if storage.resizable()]
