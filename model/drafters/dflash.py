"""DFlash drafts a block in one pass: the newest token and mask tokens, of which each predicts its own position.

The block attends to itself, and to keys and values that come from the target's hidden states. DFlash2 adds a short
convolution before and after each half of a layer, and a choice among each position's likeliest tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..batch import Batch
from ..cache import Cache
from ..decoder import Decoder
from ..kernels.drafting import convolve_block, copy_rows
from ..kernels.heads import Context
from ..kernels.inputs import prepare
from ..kernels.rows import Norm, embed, soft_cap
from ..kernels.store_and_attend import store_and_attend
from ..layers.attention import Attention
from ..layers.feed_forward import FeedForward
from ..layers.projection import Projection
from .drafter import Drafter, context_of

MOST_CANDIDATES = 32


@dataclass(frozen=True)
class Convolutions:
    """Of one half of a layer. A tap is the sum of a constant and of a number that each row predicts."""

    constants: Tensor  # float32 [before or after, tap, feature]
    projection: Projection

    def around(self, half: Callable[[Tensor], Tensor], norm: Norm, hidden: Tensor, starts: Tensor) -> None:
        """Adds the half's result to `hidden`."""
        x = prepare(hidden, norm)
        predicted = self.projection(x).unflatten(1, (2, self.constants.shape[1], -1))
        x = convolve_block(torch.empty_like(x), x, self.constants[0], predicted[:, 0], starts, False)
        convolve_block(hidden, half(x), self.constants[1], predicted[:, 1], starts, True)


@dataclass(frozen=True)
class Selector:
    """A candidate's score is its logit plus (predecessors[token before] * projection(hidden)) . successors[token]."""

    candidates: int
    projection: Projection
    predecessors: Tensor  # [vocabulary, rank], as is the next
    successors: Tensor


@dataclass(frozen=True, repr=False)
class DFlash(Drafter):
    is_sequential = False
    lookahead = 0

    context_norm: Norm
    head_norm: Norm  # `norm`, times the factor of the logits
    mask_token: int
    embedding_scale: float
    logit_cap: float | None
    head_tokens: Tensor | None  # int64, the token of each logit, if the head has only some of the vocabulary
    convolutions: Sequence[tuple[Convolutions, Convolutions]]  # these two are DFlash2's
    selector: Selector | None

    def absorb(self, target: Decoder, batch: Batch, cache: Cache, features: Tensor) -> None:
        self._store(self.fc(features), self.context_norm, batch, cache)

    def forward(self, target: Decoder, batch: Batch, cache: Cache, carried: Tensor, logits: Tensor) -> None:
        hidden = embed(target.embedding, batch.tokens, self.embedding_scale)
        for index, layer in enumerate(self.layers):
            attention, mlp, context = layer.attention, layer.feed_forward, context_of(layer, batch, cache)
            if not self.convolutions:
                hidden = mlp(attention(hidden, context))
                continue
            assert isinstance(attention, Attention) and isinstance(mlp, FeedForward)
            first, second = self.convolutions[index]
            first.around(partial(_attend, attention, context), attention.norm, hidden, batch.starts)
            second.around(partial(_feed_forward, mlp), mlp.norm, hidden, batch.starts)
        if self.selector:
            projected = self.selector.projection(hidden, self.norm)
            copy_rows(carried[:, : projected.shape[1]], projected)
        (self.head or target.head)(hidden, self.head_norm, dtype=torch.float32, out=logits)
        if self.logit_cap:
            soft_cap(logits, self.logit_cap)


def scaled(norm: Norm, factor: float) -> Norm:
    return replace(norm, weight=norm.weight * factor)


def _attend(attention: Attention, context: Context, x: Tensor) -> Tensor:
    q, k, v = attention.qkv.each(x)
    return attention.out.projection(store_and_attend(q, k, v, attention.heads, context, attention.deterministic))


def _feed_forward(mlp: FeedForward, x: Tensor) -> Tensor:
    return mlp.down.projection(mlp.gate_up(x))
