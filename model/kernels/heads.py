"""What the attention kernels are told: a layer's constants, and where a batch's keys and values lie."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.batch import Batch

LOG2_E = math.log2(math.e)  # the kernels' softmax is in base 2
COUNTERS = 256  # at least one for each multiprocessor
_NO_WINDOW = 1 << 30


@dataclass(frozen=True, eq=False)
class Heads:
    """One layer's description, with the tensors that go with it. They are on the layer's device."""

    description: AttentionDescription
    frequencies: Tensor  # float32, as are the next three
    sinks: Tensor  # [heads], times LOG2_E; -inf where there is none
    q_weight: Tensor | None  # the weights of the Q and K norms
    k_weight: Tensor | None
    eps: float
    arrivals: Tensor  # int32 counters of the decode kernel, which it leaves at zero

    @staticmethod
    def of(
        description: AttentionDescription,
        device: torch.device | str,
        sinks: Tensor | None = None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
    ) -> "Heads":
        frequencies = torch.tensor(description.rope.frequencies, dtype=torch.float32, device=device)
        sinks = frequencies.new_full((description.heads,), -math.inf) if sinks is None else sinks.float() * LOG2_E
        arrivals = torch.zeros(COUNTERS, dtype=torch.int32, device=device)
        return Heads(description, frequencies, sinks.to(device), q_weight, k_weight, eps, arrivals)

    @property
    def window(self) -> int:
        return min(self.description.window or _NO_WINDOW, _NO_WINDOW)

    @property
    def scale(self) -> float:
        return self.description.scale * LOG2_E


class Context(NamedTuple):
    """A batch as one layer sees it: `Batch` and the layer's kind of cache say what each field holds."""

    pages: Tensor
    table: Tensor
    slots: Tensor
    positions: Tensor
    starts: Tensor
    lengths: Tensor
    decodes: int
    verifies: bool = False

    @staticmethod
    def of(batch: Batch, group: int, pages: Tensor) -> "Context":
        table, slots = batch.tables[group], batch.slots[group]
        return Context(pages, table, slots, batch.positions, batch.starts, batch.lengths, batch.decodes, batch.verifies)

    @property
    def is_decode(self) -> bool:
        return self.decodes == self.lengths.shape[0]

    def decode_part(self) -> "Context":
        """The sequences that decode. A kernel may take row s for one that has no row: run `prefill_part` after it."""
        count = self.decodes
        return self._replace(table=self.table[:count], starts=self.starts[: count + 1], lengths=self.lengths[:count])

    def prefill_part(self) -> "Context":
        """The other sequences. Their rows keep their numbers, so the first need not be row 0."""
        count = self.decodes
        table, starts, lengths = self.table[count:], self.starts[count:], self.lengths[count:]
        return self._replace(table=table, starts=starts, lengths=lengths, decodes=0)
