"""The feed-forward half of a layer: dense, routed to experts, or both. Each adds to the hidden state in place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..architectures import Routing
from ..kernels.inputs import prepare
from ..kernels.routing import Routes, combine, route
from ..kernels.rows import Norm
from ..kernels.shared_expert import ExpertNorms, combine_gated, combine_normed
from .projection import Projection
from .residual import Residual


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    gate_up: Projection
    down: Residual

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.down(hidden, self.gate_up(hidden, self.norm))


@dataclass(frozen=True)
class Routed:
    """The routed experts of a layer."""

    routing: Routing
    router: Projection
    gate_up: Projection
    down: Projection
    scales: Tensor | None = None

    def scored(self, hidden: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """`norm(hidden)`, and the router's logits for it."""
        x, (logits,) = self.router.each_with_input(hidden, norm, torch.float32)
        return x, logits

    def __call__(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Routes]:
        """A row for each token and each of its experts, and where they are."""
        fp8 = self.gate_up.takes_plain_fp8(len(x) * self.routing.top_k)
        routes = route(x, logits, self.routing, self.scales, fp8)
        return self.down(self.gate_up(routes.rows, routes=routes), routes=routes._replace(settled=True)), routes


@dataclass(frozen=True)
class Experts:
    norm: Norm
    routed: Routed

    def __call__(self, hidden: Tensor) -> Tensor:
        return combine(hidden, *self.routed(*self.routed.scored(hidden, self.norm)))


@dataclass(frozen=True)
class GatedSharedExperts:
    norm: Norm
    gate_up: Projection  # these two are the shared expert
    down: Projection
    gate: Tensor
    routed: Routed

    def __call__(self, hidden: Tensor) -> Tensor:
        x, logits = self.routed.scored(hidden, self.norm)
        shared = self.down(self.gate_up(x))
        return combine_gated(hidden, *self.routed(x, logits), shared, x, self.gate)


@dataclass(frozen=True)
class NormedSharedExperts:
    norm: Norm
    gate_up: Projection  # these three are the shared expert
    down: Projection
    routed_norm: Norm
    router_norm: Norm
    routed: Routed
    output_norms: ExpertNorms

    def __call__(self, hidden: Tensor) -> Tensor:
        shared = self.down(self.gate_up(hidden, self.norm))
        _, logits = self.routed.scored(hidden, self.router_norm)
        y, routes = self.routed(prepare(hidden, self.routed_norm), logits)
        return combine_normed(hidden, y, routes, shared, self.output_norms)


AnyFeedForward = FeedForward | Experts | GatedSharedExperts | NormedSharedExperts
