"""The projection that ends each half of a layer."""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.rows import Norm, add_normed
from .projection import Projection


@dataclass(frozen=True)
class Residual:
    projection: Projection
    norm: Norm | None = None  # of the projection's output, as in Gemma
    scale: float = 1.0  # of the sum, with a norm

    def __call__(self, hidden: Tensor, x: Tensor) -> Tensor:
        """Adds the projection of `x` to `hidden`, in place."""
        if self.norm is None:
            return self.projection(x, residual=hidden)
        return add_normed(hidden, self.projection(x), self.norm, self.scale)
