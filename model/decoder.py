"""The one decoder that runs every architecture, in every format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cutlass_plans.runtime.tracing import span

from .architectures import AttentionDescription, DeltaNetDescription, Description
from .batch import Batch
from .cache import Cache, PageGroup, Pages, Shared, State, group_layers
from .kernels.heads import Context
from .kernels.rows import Norm, embed, soft_cap
from .layers.attention import Attention, DeltaNet
from .layers.feed_forward import AnyFeedForward
from .layers.per_layer import PerLayerInput, PerLayerTable
from .layers.projection import Projection


@dataclass(frozen=True)
class Layer:
    attention: Attention | DeltaNet
    feed_forward: AnyFeedForward
    per_layer_input: PerLayerInput | None
    page_group: int
    place: int  # among the layers of that group


@dataclass(frozen=True, repr=False)
class Decoder:
    """On a GPU neither method waits for it or launches a kernel of torch's, so a step can be one CUDA graph."""

    description: Description
    embedding: Tensor
    per_layer_table: PerLayerTable | None
    layers: Sequence[Layer]
    norm: Norm
    head: Projection
    page_groups: tuple[PageGroup, ...]
    weight_bytes: int
    formats: str  # such as "nvfp4"

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def forward(
        self,
        batch: Batch,
        cache: Cache,
        out: Tensor | None = None,
        after_layer: Callable[[int, Tensor], object] | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Updates the cache, and returns the batch's hidden states [rows, hidden size], in `out` if it is given.

        `after_layer` is shown each layer's index and its hidden states, which the next layer overwrites. Given int32
        `rows`, the result has only those, and the last layer's feed-forward skips the others.
        """
        hidden = embed(self.embedding, batch.tokens, self.description.embedding_scale, out)
        per_layer = self.per_layer_table(batch.tokens, hidden) if self.per_layer_table else None
        for index, layer in enumerate(self.layers):
            context = Context.of(batch, layer.page_group, cache[layer.page_group][layer.place], index)
            with span("layer", index, "attention"):
                hidden = layer.attention(hidden, context)
            if rows is not None and layer is self.layers[-1]:
                hidden = embed(hidden, rows)
                if per_layer is not None:
                    per_layer = embed(per_layer.flatten(1), rows).unflatten(1, per_layer.shape[1:])
                if not len(rows):
                    break
            with span("layer", index, "feed-forward"):
                hidden = layer.feed_forward(hidden)
                if layer.per_layer_input and per_layer is not None:
                    hidden = layer.per_layer_input(hidden, per_layer[:, index])
            if after_layer:
                after_layer(index, hidden)
        return hidden

    def logits(self, hidden: Tensor, rows: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Float32 [rows, vocabulary], for the int32 `rows` of `hidden` or for all."""
        with span("logits"):
            logits = self.head(hidden, self.norm, rows=rows, dtype=torch.float32, out=out)
            return soft_cap(logits, cap) if (cap := self.description.logit_cap) else logits


def page_groups(description: Description) -> tuple[tuple[PageGroup, ...], list[tuple[int, int]]]:
    """The groups, and for each layer its group and its place in it."""
    return group_layers([_cache_of(layer.attention) for layer in description.layers])


def _cache_of(attention: AttentionDescription | DeltaNetDescription) -> Pages | State | Shared:
    if isinstance(attention, DeltaNetDescription):
        return State(attention.state_bytes)
    if attention.kv_source is not None:
        return Shared(attention.kv_source)
    dtype = torch.float8_e4m3fn if attention.fp8_cache else torch.bfloat16
    return Pages(attention.kv_heads, attention.head_dim, attention.window, dtype)
