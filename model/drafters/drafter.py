"""What all drafters have: attention layers whose cache is filled from the target's hidden states, and a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from ..architectures import AttentionDescription, parts
from ..batch import Batch
from ..builder import Builder
from ..cache import Cache, PageGroup
from ..decoder import Decoder, Layer, page_groups
from ..kernels.drafting import COPY_ROWS, copy_rows
from ..kernels.heads import Context, Heads
from ..kernels.inputs import input_kernel, prepare
from ..kernels.rope import rope_kernels, rotate_and_store
from ..kernels.rows import Norm
from ..layers.attention import Attention
from ..layers.projection import Projection
from ..spec import Source
from .checkpoint import DrafterCheckpoint


@dataclass(frozen=True, repr=False)
class Drafter(ABC):
    """`features` are the target's hidden states after the layers `taps`, side by side: [rows, taps * hidden size].

    Batches and caches have the drafter's own page groups alone. No method waits for the GPU or launches a kernel of
    torch's.
    """

    # Whether a pass drafts one token of each sequence, from its features and the token after them. Else one pass
    # drafts them all, from the newest token and mask tokens.
    is_sequential: ClassVar[bool]
    lookahead: ClassVar[int]  # from a row's position to that of the token which it drafts

    taps: tuple[int, ...]
    fc: Projection
    layers: Sequence[Layer]
    keys_and_values: Projection  # of all layers in one GEMM, for rows that need no query
    key_heads: Sequence[Heads]  # each layer's, with as few query heads as can be
    norm: Norm
    head: Projection | None  # None for the target's
    page_groups: tuple[PageGroup, ...]

    def tap(self, target: Decoder, features: Tensor, layer: int, hidden: Tensor) -> None:
        """For the target's `after_layer`. As in transformers, the last layer's hidden states are normed."""
        for place, tap in enumerate(self.taps):
            if tap == layer:
                normed = prepare(hidden, target.norm) if layer == len(target.layers) - 1 else hidden
                copy_rows(features[: len(hidden)].unflatten(1, (len(self.taps), -1))[:, place], normed)

    @abstractmethod
    def absorb(self, target: Decoder, batch: Batch, cache: Cache, features: Tensor) -> None:
        """Stores the keys and values of the batch's rows."""

    @abstractmethod
    def forward(self, target: Decoder, batch: Batch, cache: Cache, carried: Tensor, logits: Tensor) -> None:
        """One pass. It writes `logits`, and replaces `carried` by what the choice of tokens or the next pass needs."""

    def _store(self, x: Tensor, norm: Norm, batch: Batch, cache: Cache) -> None:
        results = self.keys_and_values.each(x, norm)
        for layer, heads, k, v in zip(self.layers, self.key_heads, results[::2], results[1::2], strict=True):
            rotate_and_store(k, k, v, heads, context_of(layer, batch, cache))  # the keys stand in for queries


def context_of(layer: Layer, batch: Batch, cache: Cache) -> Context:
    return Context.of(batch, layer.page_group, cache[layer.page_group][layer.place])


class DrafterBuilder(Builder):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        assert isinstance(source.checkpoint, DrafterCheckpoint)
        self.source, self.architecture = source, source.checkpoint.architecture

    def norm(self, use: str) -> Norm:
        return self._norm(self.architecture.own.vectors[use])

    def projection(self, use: str, norm: bool = False) -> Projection:
        return self.source.projection(self.architecture.own.groups[use], norm=norm)

    def common(self) -> dict[str, Any]:
        """The fields of `Drafter`."""
        source, description = self.source, self._description
        groups, places = page_groups(description)
        layers = [self._layer(index, *place) for index, place in enumerate(places)]
        matrices = [matrix for names in parts.layers(description) for matrix in names.groups["qkv"][1:]]
        source.needs(lambda arch: [COPY_ROWS.kernel(arch), input_kernel(self._hidden, arch, norm=True)])
        return {
            "taps": self.architecture.taps,
            "fc": self.projection("fc"),
            "layers": layers,
            "keys_and_values": source.projection(matrices, norm=True),
            "key_heads": [self._key_heads(layer) for layer in layers],
            "norm": self._norm(parts.final_norm(description)),
            "head": self.projection("head", norm=True) if "head" in self.architecture.own.groups else None,
            "page_groups": groups,
        }

    def _key_heads(self, layer: Layer) -> Heads:
        assert isinstance(layer.attention, Attention)
        heads = layer.attention.heads
        description: AttentionDescription = replace(heads.description, heads=heads.description.kv_heads, gated=False)
        self.source.needs(lambda arch: rope_kernels(description, arch))
        return replace(heads, description=description)
