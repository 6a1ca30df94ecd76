"""The attention half of a layer."""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.attention import attend
from ..kernels.heads import Context, Heads
from ..kernels.rope import rotate_and_store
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
        projected = self.qkv.each(hidden, self.norm)
        q = rotate_and_store(projected[0], projected[1], projected[-1], self.heads, context)
        return self.out(hidden, attend(q, self.heads, context, self.deterministic))
