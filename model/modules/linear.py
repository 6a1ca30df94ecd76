"""The public layers. Each takes `x` of [..., K] in bfloat16, float16 or float32, and gives results of that type.

A weight is a `Weight`, or a plain [N, K] tensor, which is rounded to BF16. `activations` is "bf16", "fp8", "fp4", or
"auto": FP4 on Blackwell for a weight with an input scale. With `deterministic`, a row's bits depend on no other row.
"""

from collections.abc import Sequence

from torch import Tensor

from cutlass_plans.weights import Gate, Weight

from ..layers.projection import split
from .packed_module import PackedModule


class Linear(PackedModule):
    """`x W^T + bias`."""

    def __init__(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        activations: str = "auto",
        deterministic: bool = False,
    ) -> None:
        super().__init__([weight], [bias], None, activations, deterministic)
        self.out_features = self._widths[0]

    def forward(self, x: Tensor) -> Tensor:
        return self._results(x)[0]


class ProjectionPack(PackedModule):
    """Several projections of one input, which is prepared once. Those of one format are one launch."""

    def __init__(
        self,
        weights: Sequence[Weight | Tensor],
        biases: Sequence[Tensor | None] | None = None,
        activations: str = "auto",
        deterministic: bool = False,
    ) -> None:
        if isinstance(weights, Weight | Tensor):
            raise ValueError("weights is a single weight; expected a list of them")
        super().__init__(list(weights), biases, None, activations, deterministic)
        self.out_features = self._widths

    def forward(self, x: Tensor, norm_weight: Tensor | None = None, eps: float = 1e-6) -> tuple[Tensor, ...]:
        """With `norm_weight`, the projections are of RMSNorm(x). The results of one launch are views of one tensor."""
        if norm_weight is not None:
            if norm_weight.shape != (self.in_features,) or norm_weight.device != x.device:
                found = f"{list(norm_weight.shape)} on {norm_weight.device}"
                raise ValueError(f"norm_weight is {found}; expected [{self.in_features}] on {x.device}")
            if not eps >= 0:
                raise ValueError(f"eps is {eps}; expected 0 or more")
            norm_weight = norm_weight.detach()
        return split(self._results(x, norm_weight, eps), self._shards, self._widths)


class SwiGLU(PackedModule):
    """`silu(x gate^T) * (x up^T)`. For weights of one format it is one launch, and writes nothing but the result."""

    def __init__(
        self,
        w_gate: Weight | Tensor,
        w_up: Weight | Tensor,
        biases: Sequence[Tensor | None] | None = None,
        activations: str = "auto",
        deterministic: bool = False,
    ) -> None:
        super().__init__([w_gate, w_up], biases, Gate.SILU, activations, deterministic)
        if self._widths[0] != self._widths[1]:
            raise ValueError(f"w_gate has {self._widths[0]} outputs and w_up has {self._widths[1]}; expected the same")
        self.out_features = self._widths[0]

    def forward(self, x: Tensor) -> Tensor:
        return self._results(x)[0]
