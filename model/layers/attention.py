"""The attention half of a layer."""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.decode import store_and_attend
from ..kernels.heads import Context, Heads
from ..kernels.rows import Norm
from .projection import Projection
from .residual import Residual


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: Projection  # Q and K alone, where the values are the keys before their norm and RoPE
    heads: Heads
    out: Residual
    deterministic: bool

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        q, k, *v = self.qkv.each(hidden, self.norm)
        return self.out(hidden, store_and_attend(q, k, v[0] if v else k, self.heads, context, self.deterministic))
