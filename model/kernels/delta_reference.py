"""What Gated DeltaNet's kernels are told, and the result that they must give."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from cutlass_plans.weights import round_up
from mirgemm.model.architectures.description import DeltaNetDescription
from mirgemm.model.kernels.heads import LOG2_E, Context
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


class Entry(NamedTuple):
    """What one row does to a state, in the order in which its row of the journal has it."""

    updates: Tensor  # float32 [value head, feature]: the matrix decays, and gains the outer product of key and update
    keys: Tensor  # BF16 [key head, feature]
    inputs: Tensor  # BF16 [channel], for the history
    decays: Tensor  # float32 [value head], as logarithms to base 2


def entry_bytes(description: DeltaNetDescription) -> int:
    return round_up(sum(_entry_sizes(description)), 16)


def _entry_sizes(description: DeltaNetDescription) -> list[int]:
    heads, dim = description.value_heads, description.head_dim
    return [4 * heads * dim, 2 * description.key_heads * dim, 2 * description.channels, 4 * heads]


def _entry_views(row: Tensor, description: DeltaNetDescription) -> Entry:
    updates, keys, inputs, decays, _ = row.tensor_split(list(accumulate(_entry_sizes(description))))
    updates, keys = (x.view(-1, description.head_dim) for x in (updates.view(torch.float32), keys.view(torch.bfloat16)))
    return Entry(updates, keys, inputs.view(torch.bfloat16), decays.view(torch.float32))


def reference(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, heads: DeltaHeads, context: Context, deterministic: bool = False
) -> Tensor:
    """A token at a time, rounding the state after each as it is stored: it is always deterministic."""
    description = heads.description
    qkv, z, b, a = _in_order(description, qkv, z, b, a)
    betas, decays = b.double().sigmoid(), (-heads.rates * softplus(a.double() + heads.dt_biases) * LOG2_E).float()
    out = qkv.new_zeros(len(qkv), description.value_heads, description.head_dim)
    group = description.value_heads // description.key_heads
    for rows, position, old, new in _sequences(context):
        state, earlier = _load(old, position, description)
        inputs = torch.cat([earlier, qkv[rows.start : rows.stop]])
        for row, q, k, v in zip(rows, *_convolved(inputs, heads), strict=True):
            expected = (k[:, None] @ state.double())[:, 0] * decays[row, :, None].double().exp2()
            entry = Entry((betas[row, :, None] * (v - expected)).float(), k[::group], qkv[row], decays[row])
            state = _updated(state, entry)
            out[row] = (q[:, None] @ state.double())[:, 0]
            if context.journal is not None:
                for view, values in zip(_entry_views(context.journal[row], description), entry, strict=True):
                    view.copy_(values)
        if context.journal is None:
            _store(new, position + len(rows), state, inputs, description)
    return (normalized(out, heads.norm.eps) * heads.norm.weight * silu(z.double()).view_as(out)).flatten(1).bfloat16()


def replay_reference(kept: Tensor, description: DeltaNetDescription, context: Context) -> None:
    assert context.journal is not None
    for rows, position, old, new in _sequences(context):
        entries = [_entry_views(context.journal[row], description) for row in rows[: 1 + int(kept[rows.start])]]
        state, earlier = _load(old, position, description)
        inputs = torch.cat([earlier, torch.stack([entry.inputs for entry in entries])])
        _store(new, position + len(entries), reduce(_updated, entries, state), inputs, description)


def _sequences(context: Context) -> Iterator[tuple[range, int, Tensor, Tensor]]:
    """But for padding: each one's rows, its first position, and the states that it reads and writes."""
    fields = pairwise(context.starts.tolist()), context.lengths.tolist(), context.table[:, :2].tolist()
    for (start, end), length, (read, write) in zip(*fields, strict=True):
        if length:
            yield range(start, end), length - (end - start), context.pages[read], context.pages[write]


def _load(state: Tensor, position: int, description: DeltaNetDescription) -> tuple[Tensor, Tensor]:
    """The matrices, and the convolution's `taps - 1` inputs before `position`."""
    matrices, history = state_views(state, description)
    earlier = torch.arange(position + 1 - description.taps, position, device=state.device)
    inputs = history[earlier % description.taps].where(earlier[:, None] >= 0, 0)
    return matrices if position else torch.zeros_like(matrices), inputs


def _store(state: Tensor, position: int, matrices: Tensor, inputs: Tensor, description: DeltaNetDescription) -> None:
    """`inputs` end before `position`."""
    own, history = state_views(state, description)
    earlier = torch.arange(position + 1 - description.taps, position, device=state.device)
    own.copy_(matrices)
    history[earlier % description.taps] = inputs[len(inputs) - len(earlier) :]


def _updated(matrices: Tensor, entry: Entry) -> Tensor:
    keys = entry.keys.double().repeat_interleave(len(matrices) // len(entry.keys), 0)
    decayed = matrices * entry.decays[:, None, None].double().exp2()
    return decayed.addcmul_(keys[..., None], entry.updates[:, None].double()).float()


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
