"""Linear layers that share an input: it is prepared once, and weights of one format are one launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from cutlass_plans.weights import Gate, PackedWeight

from ..kernels.routing import Routes
from ..kernels.rows import Norm, activate
from .product import Prepared, Product


@dataclass(frozen=True)
class Projection:
    """Made by `build_projection`. Inputs are BF16 [tokens, K]; with experts they are sorted as `routes` says."""

    products: tuple[Product, ...]
    widths: tuple[int, ...]  # of each weight's output
    gate: Gate | None = None  # joins two weights' outputs into one
    deterministic: bool = False

    @property
    def in_features(self) -> int:
        return self.products[0].weight.form.in_features

    @property
    def tensors(self) -> Iterator[Tensor | None]:
        for product in self.products:
            yield from (*product.weight.tensors, product.input.order, product.input.scale)

    def followed_by(self, other: "Projection") -> "Projection":
        """The same projection, whose last launch prefetches for the first one of `other`."""
        *earlier, last = self.products
        upcoming = other.products[0].weight
        if not isinstance(last.weight, PackedWeight) or not isinstance(upcoming, PackedWeight):
            return self
        return replace(self, products=(*earlier, replace(last, weight=last.weight.followed_by(upcoming))))

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        *,
        rows: Tensor | None = None,
        routes: Routes | None = None,
        dtype: torch.dtype = torch.bfloat16,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The result of a single weight or of a gated pair, for `norm(x[rows])`. It is added to `residual` in place."""
        if len(self.products) > 1:
            assert self.gate is not None and rows is None and out is None and residual is None
            gate, up = self.launch(x, norm, torch.float32, routes)
            return activate(gate, up, self.gate, dtype)
        product = self.products[0]
        return product.multiply(
            product.prepare(x, norm, rows, routes), self.deterministic, routes, dtype, out, residual
        )

    def each(self, x: Tensor, norm: Norm | None = None) -> Sequence[Tensor]:
        """Every weight's result."""
        return split(self.launch(x, norm, torch.bfloat16), [product.members for product in self.products], self.widths)

    def launch(self, x: Tensor, norm: Norm | None, dtype: torch.dtype, routes: Routes | None = None) -> list[Tensor]:
        """Every product's result."""
        if len(self.products) == 1:
            return [self(x, norm, routes=routes, dtype=dtype)]
        inputs: list[Prepared] = []
        for index, (product, source) in enumerate(zip(self.products, self._sources, strict=True)):
            inputs.append(product.prepare(x, norm, None, routes) if source == index else inputs[source])
        return [p.multiply(x, self.deterministic, routes, dtype) for p, x in zip(self.products, inputs, strict=True)]

    @cached_property
    def _sources(self) -> list[int]:
        """For each product the first one whose prepared input it can use. Plain inputs are all the same."""
        plain = [index for index, product in enumerate(self.products) if product.input.is_plain]
        return [plain[0] if index in plain else index for index in range(len(self.products))]


def split(results: Sequence[Tensor], members: Sequence[Sequence[int]], widths: Sequence[int]) -> tuple[Tensor, ...]:
    """Views of the products' results, one for each weight. `members` says which weights each product has."""
    if len(results) == 1:
        return tuple(results[0].split_with_sizes(widths, -1))
    views: dict[int, Tensor] = {}
    for result, own in zip(results, members, strict=True):
        views.update(zip(own, result.split_with_sizes([widths[member] for member in own], -1), strict=True))
    return tuple(views[member] for member in range(len(widths)))
