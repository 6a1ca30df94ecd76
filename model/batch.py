"""What one forward pass works on: sequences packed without padding, and the pages that hold their keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PAGE_TOKENS = 16


@dataclass(frozen=True)
class PageGroup:
    """Layers that share a page table: one page id names a page in each of them."""

    layers: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # the current token and the `window - 1` before it

    @property
    def page_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * PAGE_TOKENS * self.head_dim * torch.bfloat16.itemsize


class KVCache:
    """A pool of pages for each group. Pages start uninitialised: no kernel's result depends on an unused slot."""

    def __init__(self, groups: Sequence[PageGroup], page_counts: Sequence[int], device: torch.device | str) -> None:
        # pages[group][layer] is [page, KV head, key or value, slot in the page, feature].
        self.pages = [
            torch.empty(
                (group.layers, count, group.kv_heads, 2, PAGE_TOKENS, group.head_dim),
                dtype=torch.bfloat16,
                device=device,
            ).unbind()
            for group, count in zip(groups, page_counts, strict=True)
        ]


@dataclass(frozen=True)
class Batch:
    """The new tokens of some sequences, one row each, a sequence's rows together and in order.

    Every tensor is int32, on the model's device, and starts on 16 bytes. Nothing on the host depends on their
    values, so a captured graph serves any batch of the same shapes. A padding row is a sequence of its own, with
    length 0 and slot -1. Table entries outside a sequence's length or its group's window are never read.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    starts: Tensor  # [sequences + 1]: sequence s has the rows from starts[s] to starts[s + 1]
    lengths: Tensor  # [sequences], the new tokens included
    tables: Sequence[Tensor]  # for each page group, [sequences, any width]: position p is in page p // PAGE_TOKENS
    slots: Sequence[Tensor]  # for each page group, [rows]: page * PAGE_TOKENS + position % PAGE_TOKENS

    @property
    def is_decode(self) -> bool:
        """Whether every sequence has exactly one row. None may have no row."""
        return self.tokens.shape[0] == self.lengths.shape[0]
