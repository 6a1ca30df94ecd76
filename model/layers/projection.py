"""Linear layers that share an input: it is prepared once, and weights of one format are one launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_plans.gemm import Input
from cutlass_plans.weights import Gate

from ..kernels.inputs import prepare
from ..kernels.router import norm_and_multiply, suits
from ..kernels.routing import Routes
from ..kernels.rows import Norm, activate
from .gemm import Gemm


@dataclass(frozen=True)
class Projection:
    """Made by `build_projection`. Inputs are BF16 [tokens, K]; with experts they are sorted as `routes` says."""

    gemms: tuple[Gemm, ...]  # none in a decoder that was built without its weights
    widths: tuple[int, ...]  # of each weight's output
    gate: Gate | None = None  # joins two weights' outputs into one
    deterministic: bool = False

    @property
    def in_features(self) -> int:
        return self.gemms[0].weight.form.in_features

    @property
    def tensors(self) -> Iterator[Tensor | None]:
        for gemm in self.gemms:
            yield from (*gemm.weight.tensors, gemm.input.order, gemm.input.scale)

    def followed_by(self, other: "Projection") -> "Projection":
        """The same projection, whose last launch prefetches for the first one of `other`."""
        if not self.gemms:
            return self
        *earlier, last = self.gemms
        upcoming = other.gemms[0].weight
        return replace(self, gemms=(*earlier, replace(last, weight=last.weight.followed_by(upcoming))))

    def takes_plain_fp8(self, tokens: int) -> bool:
        """Whether so many tokens may come already quantized, by a kernel that knows nothing else of the weights."""
        return all(gemm.input.is_plain and gemm.takes_fp8(tokens, self.deterministic) for gemm in self.gemms)

    def __call__(
        self,
        x: Input,
        norm: Norm | None = None,
        *,
        rows: Tensor | None = None,
        routes: Routes | None = None,
        dtype: torch.dtype = torch.bfloat16,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The result of a single weight or of a gated pair, for `norm(x[rows])`. It is added to `residual` in place."""
        if len(self.gemms) > 1:
            assert self.gate is not None and rows is None and out is None and residual is None
            gate, up = self.launch(x, norm, torch.float32, routes)
            return activate(gate, up, self.gate, dtype)
        gemm = self.gemms[0]
        x = gemm.prepare(x, self.deterministic, norm, rows, routes)
        return gemm.multiply(x, self.deterministic, routes, dtype, out, residual)

    def each(self, x: Tensor, norm: Norm | None = None, dtype: torch.dtype = torch.bfloat16) -> Sequence[Tensor]:
        """Every weight's result."""
        return split(self.launch(x, norm, dtype), [gemm.shards for gemm in self.gemms], self.widths)

    def each_with_input(self, x: Tensor, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Sequence[Tensor]]:
        """`norm(x)`, and every weight's result."""
        if self.fuses_norm(x):
            *others, last = self.gemms
            x, result = norm_and_multiply(x, norm, last.weight.codes, last.weight.bias, dtype)
            results = [*(gemm.multiply(x, self.deterministic, None, dtype) for gemm in others), result]
        else:
            x = prepare(x, norm)
            results = self.launch(x, None, dtype)
        return x, split(results, [gemm.shards for gemm in self.gemms], self.widths)

    def fuses_norm(self, x: Tensor) -> bool:
        """Whether the last GEMM can join the norm's launch. That sums in an order of its own."""
        last = self.gemms[-1].weight
        is_plain = last.form.encoding.format == "bf16" and all(gemm.input.is_plain for gemm in self.gemms)
        return suits(x, last.form.rows) and is_plain and not self.deterministic

    def launch(self, x: Input, norm: Norm | None, dtype: torch.dtype, routes: Routes | None = None) -> list[Tensor]:
        """Every GEMM's result."""
        deterministic = self.deterministic
        if len(self.gemms) == 1:
            gemm = self.gemms[0]
            return [gemm.multiply(gemm.prepare(x, deterministic, norm, None, routes), deterministic, routes, dtype)]
        # Plain inputs are all the same, except that some may be in FP8.
        tokens = len(x if isinstance(x, Tensor) else x.codes)
        keys = [g.takes_fp8(tokens, deterministic) if g.input.is_plain else g.shards for g in self.gemms]
        distinct = dict(zip(keys, self.gemms, strict=True))
        inputs = {key: gemm.prepare(x, deterministic, norm, None, routes) for key, gemm in distinct.items()}
        return [g.multiply(inputs[key], deterministic, routes, dtype) for key, g in zip(keys, self.gemms, strict=True)]


def split(results: Sequence[Tensor], shards: Sequence[Sequence[int]], widths: Sequence[int]) -> tuple[Tensor, ...]:
    """Views of the GEMMs' results, one for each weight. `shards` says which weights each GEMM has."""
    if len(results) == 1:
        return tuple(results[0].split_with_sizes(widths, -1))
    views: dict[int, Tensor] = {}
    for result, own in zip(results, shards, strict=True):
        views.update(zip(own, result.split_with_sizes([widths[shard] for shard in own], -1), strict=True))
    return tuple(views[shard] for shard in range(len(widths)))
