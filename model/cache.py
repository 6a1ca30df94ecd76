"""What a layer keeps of earlier tokens, and how all kinds of it lie in one block of memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

PAGE_TOKENS = 16

Cache = Sequence[Sequence[Tensor]]  # [group][layer of the group], each as its kind's `view` gives it


@dataclass(frozen=True)
class Pages:
    """Keys and values, in pages of PAGE_TOKENS tokens."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # the current token and the `window - 1` before it
    dtype: torch.dtype = torch.bfloat16  # or E4M3, with the scales in each layer's `Heads`

    @property
    def nbytes(self) -> int:
        return self.kv_heads * 2 * PAGE_TOKENS * self.head_dim * self.dtype.itemsize

    def view(self, pages: Tensor) -> Tensor:
        """Contiguous [page, KV head, key or value, slot in the page, feature]."""
        return pages.view(self.dtype).view(-1, self.kv_heads, 2, PAGE_TOKENS, self.head_dim)


@dataclass(frozen=True)
class State:
    """A recurrent state. One page holds all of it, however long the sequence is."""

    nbytes: int

    def view(self, pages: Tensor) -> Tensor:
        """uint8 [page, nbytes], whose rows are a multiple of 16 bytes apart."""
        return pages[:, : self.nbytes]


@dataclass(frozen=True)
class Shared:
    """The cache of an earlier layer, which this one only reads."""

    layer: int


@dataclass(frozen=True)
class PageGroup:
    """Layers that keep the same kind of cache, and so share a page table: one id names a page in each of them."""

    kind: Pages | State
    layers: int


def group_layers(declared: Sequence[Pages | State | Shared]) -> tuple[tuple[PageGroup, ...], list[tuple[int, int]]]:
    """The groups, and for each layer its group and its place in it."""
    counts: dict[Pages | State, int] = {}
    places: list[tuple[int, int]] = []
    for kind in declared:
        if isinstance(kind, Shared):
            places.append(places[kind.layer])
        else:
            counts[kind] = counts.get(kind, 0) + 1
            places.append((list(counts).index(kind), counts[kind] - 1))
    return tuple(PageGroup(kind, layers) for kind, layers in counts.items()), places


class Layout:
    """The memory is cut into equal slabs. Any group may take any slab, and puts `per_slab[group]` pages in it.

    The bytes are [plane, slab, layer of the plane, page of the slab, page's bytes], and the layers of each group are
    dealt to the planes in turn. A layer sees its plane as one array of its own pages that starts at its part of slab 0,
    so page j of slab s has the id `s * strides[group] + j`, and the ids in between are never used. With one group, a
    plane is just a layer's pages.
    """

    def __init__(self, groups: Sequence[PageGroup]) -> None:
        self.groups, self._planes = groups, math.gcd(*(group.layers for group in groups))
        unit = math.lcm(16, *(group.kind.nbytes for group in groups if isinstance(group.kind, Pages)))
        # A state is padded, so that a small slab is a multiple of every page.
        self._page_bytes = [
            group.kind.nbytes + (-group.kind.nbytes % unit if isinstance(group.kind, State) else 0) for group in groups
        ]
        self._depths = [group.layers // self._planes for group in groups]
        sizes = [depth * nbytes for depth, nbytes in zip(self._depths, self._page_bytes, strict=True)]
        widths = count(0, math.lcm(*self._page_bytes))
        # The smallest slab of which no group wastes more than a sixteenth.
        self._width = next(width for width in widths if width and all(16 * (width % size) <= width for size in sizes))
        self.slab_bytes = self._planes * self._width
        self.per_slab = [self._width // size for size in sizes]
        self.strides = [self._width // nbytes for nbytes in self._page_bytes]

    def slabs_for(self, pages: Sequence[int]) -> int:
        """For so many pages of each group."""
        return sum(-(-wanted // per_slab) for wanted, per_slab in zip(pages, self.per_slab, strict=True))

    def allocate(self, slabs: int, device: torch.device | str) -> Tensor:
        """Uninitialised: no kernel's result depends on a slot that was not written."""
        return torch.empty(self._planes, slabs * self._width, dtype=torch.uint8, device=device)

    def views(self, memory: Tensor) -> Cache:
        def view(group: int, layer: int) -> Tensor:
            depth, plane = divmod(layer, self._planes)
            pages = memory[plane].view(-1, self._page_bytes[group])
            return self.groups[group].kind.view(pages[depth * self.per_slab[group] :])

        return [[view(index, layer) for layer in range(group.layers)] for index, group in enumerate(self.groups)]

    def page(self, memory: Tensor, group: int, page: int) -> Tensor:
        """The bytes of one page in all layers of its group, as 64-bit words."""
        pages = memory.view(torch.int64).view(self._planes, -1, self._page_bytes[group] // 8)
        return pages[:, page :: self.per_slab[group]][:, : self._depths[group]]
