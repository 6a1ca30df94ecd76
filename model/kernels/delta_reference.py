"""What Gated DeltaNet's kernels are told, and the result that they must give."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from mirgemm.model.architectures.description import DeltaNetDescription
from mirgemm.model.kernels.heads import Context
from mirgemm.model.kernels.rows import Norm, normalized

_L2_EPS = 1e-6


@dataclass(frozen=True, eq=False)
class DeltaHeads:
    """One layer's description, with the float32 tensors that go with it."""

    description: DeltaNetDescription
    taps: Tensor  # [tap, channel], the oldest input's first
    rates: Tensor  # [value heads], exp(A_log): a token's decay is exp(-rate * softplus(a + dt_bias))
    dt_biases: Tensor
    norm: Norm


def state_views(state: Tensor, description: DeltaNetDescription) -> tuple[Tensor, Tensor]:
    """The matrices [value head, key feature, value feature] and the history [position % taps, channel] of a state."""
    dim = description.head_dim
    matrices, history = state[: description.state_bytes].tensor_split([4 * description.value_heads * dim * dim])
    return matrices.view(torch.float32).view(-1, dim, dim), history.view(torch.bfloat16).view(description.taps, -1)


def reference(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, heads: DeltaHeads, context: Context, deterministic: bool = False
) -> Tensor:
    """A token at a time, rounding the state after each as it is stored: it is always deterministic."""
    description = heads.description
    qkv, z, b, a = _in_order(description, qkv, z, b, a)
    betas, decays = b.double().sigmoid(), (-heads.rates * softplus(a.double() + heads.dt_biases)).exp()
    out = qkv.new_zeros(len(qkv), description.value_heads, description.head_dim)
    sequences = zip(
        pairwise(context.starts.tolist()), context.lengths.tolist(), context.table[:, :3].tolist(), strict=True
    )
    for (start, end), length, (read, write, *drafts) in sequences:
        if not length:
            continue
        position, certain = length - (end - start), end - start - (drafts[0] if context.verifies else 0)
        matrices, history = state_views(context.pages[read], description)
        state = matrices if position else torch.zeros_like(matrices)
        earlier = torch.arange(position + 1 - description.taps, position, device=qkv.device)
        inputs = torch.cat([history[earlier % description.taps].where(earlier[:, None] >= 0, 0), qkv[start:end]])
        for row, q, k, v in zip(range(start, end), *_convolved(inputs, heads), strict=True):
            decayed = state * decays[row, :, None, None]
            update = betas[row, :, None, None] * (v[:, None] - k[:, None] @ decayed)
            state = decayed.addcmul_(k[..., None], update).float()
            out[row] = (q[:, None] @ state.double())[:, 0]
            if row + 1 == start + certain:
                matrices, history = state_views(context.pages[write], description)
                matrices.copy_(state)
                history[(earlier + certain) % description.taps] = inputs[certain : certain + len(earlier)]
    return (normalized(out, heads.norm.eps) * heads.norm.weight * silu(z.double()).view_as(out)).flatten(1).bfloat16()


def _in_order(description: DeltaNetDescription, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> list[Tensor]:
    if not description.interleaved:
        return [qkv, z, b, a]
    dim, group = description.head_dim, description.value_heads // description.key_heads
    vectors = qkv.unflatten(1, (description.key_heads, -1)).split([dim, dim, group * dim, group * dim], -1)
    gates = b.unflatten(1, (description.key_heads, -1)).split(group, -1)
    q, k, v, z, b, a = (part.flatten(1) for part in (*vectors, *gates))
    return [torch.cat([q, k, v], 1), z, b, a]


def _convolved(inputs: Tensor, heads: DeltaHeads) -> list[Tensor]:
    """Queries, keys and values, each [row, value head, feature], from inputs that begin `taps - 1` rows earlier."""
    description = heads.description
    key_heads, dim = description.key_heads, description.head_dim
    vectors = silu((inputs.double().unfold(0, description.taps, 1) * heads.taps.T).sum(-1)).unflatten(1, (-1, dim))
    q, k, v = vectors.tensor_split([key_heads, 2 * key_heads], 1)
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _L2_EPS) for x in (q, k))
    q, k = (x.repeat_interleave(description.value_heads // key_heads, 1) for x in (q * dim**-0.5, k))
    return [x.bfloat16().double() for x in (q, k, v)]
