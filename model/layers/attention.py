"""The half of a layer that looks at earlier tokens: attention, or Gated DeltaNet."""

from dataclasses import dataclass

from torch import Tensor

from ..kernels.delta_net import delta_net
from ..kernels.delta_reference import DeltaHeads
from ..kernels.heads import Context, Heads
from ..kernels.rows import Norm, multiply_by_gate
from ..kernels.store_and_attend import store_and_attend
from .projection import Projection
from .residual import Residual


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: Projection  # no V where the values are the keys before their norm and RoPE; Q alone where both are shared
    heads: Heads
    out: Residual
    deterministic: bool

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        q, *kv = self.qkv.each(hidden, self.norm)
        k, v = (kv[0], kv[-1]) if kv else (None, None)
        description, x = self.heads.description, store_and_attend(q, k, v, self.heads, context, self.deterministic)
        if description.gated:
            x = multiply_by_gate(x, q.unflatten(1, (description.heads, 2, -1))[:, :, 1], None)
        return self.out(hidden, x)


@dataclass(frozen=True)
class DeltaNet:
    norm: Norm
    inputs: Projection  # qkv, z, b and a; or qkvz and ba, interleaved
    heads: DeltaHeads
    out: Residual
    deterministic: bool

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        if self.inputs.fuses_norm(hidden):  # b and a are in BF16, beside quantized weights
            _, parts = self.inputs.each_with_input(hidden, self.norm, hidden.dtype)
        else:
            parts = self.inputs.each(hidden, self.norm)
        qkv, z, b, a = (parts[0], parts[0], parts[1], parts[1]) if self.heads.description.interleaved else parts
        return self.out(hidden, delta_net(qkv, z, b, a, self.heads, context, self.deterministic))
