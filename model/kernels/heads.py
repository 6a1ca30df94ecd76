"""What the attention kernels are told: a layer's constants, and where a batch's keys and values lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.batch import Batch

LOG2_E = math.log2(math.e)  # the kernels' softmax is in base 2
COUNTERS = 1024  # at least four for each multiprocessor
E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max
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
    kv_scales: Tensor  # float32 [KV head, key or value]: a key or value is this times what its page holds

    @staticmethod
    def of(
        description: AttentionDescription,
        device: torch.device | str,
        sinks: Tensor | None = None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
        cache_scales: Sequence[Tensor | None] = (None, None),
    ) -> "Heads":
        """`cache_scales` are for an FP8 cache's keys and values, of each KV head or of all. None is 1."""
        frequencies = torch.tensor(description.rope.frequencies, dtype=torch.float32, device=device)
        sinks = frequencies.new_full((description.heads,), -math.inf) if sinks is None else sinks.float() * LOG2_E
        arrivals = torch.zeros(COUNTERS, dtype=torch.int32, device=device)
        kv_scales = torch.ones(description.kv_heads, 2, dtype=torch.float32, device=device)
        for column, scales in zip(kv_scales.T, cache_scales, strict=True):
            if scales is not None:
                column.copy_(scales)
        return Heads(description, frequencies, sinks.to(device), q_weight, k_weight, eps, arrivals, kv_scales)

    def to_pages(self, kv: Tensor) -> Tensor:
        """What pages hold for keys and values [..., KV head, 2, feature]. E4M3 saturates."""
        if not self.description.fp8_cache:
            return kv.bfloat16()
        return (kv / self.kv_scales[..., None]).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)

    def from_pages(self, stored: Tensor) -> Tensor:
        """The inverse, in float64."""
        return stored.double() * self.kv_scales[..., None]

    @property
    def window(self) -> int:
        return min(self.description.window or _NO_WINDOW, _NO_WINDOW)

    @property
    def scale(self) -> float:
        return self.description.scale * LOG2_E


def pages_type(description: AttentionDescription) -> str:
    """In a Triton signature."""
    return "*fp8e4nv:16" if description.fp8_cache else "*bf16:16"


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
    journal: Tensor | None = None

    @staticmethod
    def of(batch: Batch, group: int, pages: Tensor, layer: int = -1) -> "Context":
        rows = batch.slots[group], batch.positions, batch.starts, batch.lengths
        return Context(pages, batch.tables[group], *rows, batch.decodes, batch.verifies, batch.journals.get(layer))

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
