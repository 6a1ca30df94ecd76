"""The feed-forward half of a layer: dense, or routed to experts. Both add to the hidden state in place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..architectures import Routing
from ..kernels.inputs import prepare
from ..kernels.routing import combine, route
from ..kernels.rows import Norm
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
class Experts:
    norm: Norm
    routing: Routing
    router: Projection
    gate_up: Projection
    down: Projection

    def __call__(self, hidden: Tensor) -> Tensor:
        x = prepare(hidden, self.norm)
        routes = route(x, self.router(x, dtype=torch.float32), self.routing)
        y = self.down(self.gate_up(routes.rows, routes=routes), routes=routes._replace(settled=True))
        return combine(hidden, y, routes)
