"""What one forward pass works on: sequences packed end to end, and where their caches lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from .cache import PAGE_TOKENS

__all__ = ["PAGE_TOKENS", "Batch"]


@dataclass(frozen=True)
class Batch:
    """The new tokens of some sequences, one row each, a sequence's rows together and in order.

    Every tensor is int32, on the model's device, and starts on 16 bytes. Nothing on the host depends on their
    values, so a graph serves any batch of the same shapes and `decodes`.

    Padding is a sequence of length 0. It has any number of rows, or none; their slots are -1, and it reads and writes
    no cache. Every row belongs to some sequence.

    The first `decodes` sequences decode: sequence s among them has row s alone. If other sequences follow, the last
    of these may be padding with no row, so that one graph serves any number up to `decodes`. There are at least
    `decodes` rows.

    For a group of pages, a table is [sequences, any width], and position p is in page `table[p // PAGE_TOKENS]`.
    Entries outside a sequence's length or its group's window are never read. For a group of states, a sequence reads
    the page `table[0]`, unless it starts at position 0 and so from zeros, and after its last row writes `table[1]`.
    The two may be the same. No sequence reads a page that another writes in the same pass.

    In a batch that `verifies`, no sequence decodes and each has a few rows, of which all but the first are drafts.
    It writes no state: see `journal.py`.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    starts: Tensor  # [sequences + 1]: sequence s has the rows from starts[s] to starts[s + 1]
    lengths: Tensor  # [sequences], the new tokens included
    tables: Sequence[Tensor]  # for each page group
    slots: Sequence[Tensor]  # for each page group, [rows]: page * PAGE_TOKENS + position % PAGE_TOKENS; not for states
    decodes: int = 0
    verifies: bool = False
    journals: Mapping[int, Tensor] = field(default_factory=dict)  # if it verifies, for each layer with a state

    @property
    def is_decode(self) -> bool:
        """Whether every sequence has exactly one row."""
        return self.decodes == self.lengths.shape[0]
