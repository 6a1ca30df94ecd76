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

    def __call__(self, x: Tensor, router_input: Tensor) -> tuple[Tensor, Routes]:
        """A row for each token and each of its experts, and where they are."""
        routes = route(x, self.router(router_input, dtype=torch.float32), self.routing, self.scales)
        return self.down(self.gate_up(routes.rows, routes=routes), routes=routes._replace(settled=True)), routes


@dataclass(frozen=True)
class Experts:
    norm: Norm
    routed: Routed

    def __call__(self, hidden: Tensor) -> Tensor:
        x = prepare(hidden, self.norm)
        return combine(hidden, *self.routed(x, x))


@dataclass(frozen=True)
class GatedSharedExperts:
    norm: Norm
    gate_up: Projection  # these two are the shared expert
    down: Projection
    gate: Tensor
    routed: Routed

    def __call__(self, hidden: Tensor) -> Tensor:
        x = prepare(hidden, self.norm)
        shared = self.down(self.gate_up(x))
        return combine_gated(hidden, *self.routed(x, x), shared, x, self.gate)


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
        y, routes = self.routed(prepare(hidden, self.routed_norm), prepare(hidden, self.router_norm))
        return combine_normed(hidden, y, routes, shared, self.output_norms)


AnyFeedForward = FeedForward | Experts | GatedSharedExperts | NormedSharedExperts
