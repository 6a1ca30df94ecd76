"""Per-layer embeddings: a token has a small one for each layer, which that layer gates and adds at its end."""

from dataclasses import dataclass

from torch import Tensor

from cutlass_plans.weights import Gate

from ..architectures.description import PerLayerEmbeddings
from ..kernels.rows import Norm, add_normed, embed, multiply_by_gate
from .projection import Projection
from .residual import Residual


@dataclass(frozen=True)
class PerLayerTable:
    description: PerLayerEmbeddings
    table: Tensor
    projection: Projection  # of the token's main embedding
    norm: Norm  # of each layer's part of that projection

    def __call__(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """[rows, layer, feature]."""
        width, embeddings = self.description.width, embed(self.table, tokens, self.description.scale)
        add_normed(embeddings.view(-1, width), self.projection(hidden).view(-1, width), self.norm, 2**-0.5)
        return embeddings.unflatten(1, (-1, width))


@dataclass(frozen=True)
class PerLayerInput:
    gate: Projection
    activation: Gate
    out: Residual

    def __call__(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        return self.out(hidden, multiply_by_gate(embedding, self.gate(hidden)[:, None], self.activation))
