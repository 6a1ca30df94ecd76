"""From a trainer's names and tensors to the decoder's: one linear layer, table or vector at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import torch
from torch import Tensor

from ..architectures import parts
from ..architectures.parts import Matrix
from ..checkpoint import Checkpoint
from ..checkpoint.stacked import Stack
from ..checkpoint.tensors import FLOATS, own_name

_ENDS = (f"{parts.EMBEDDING}.weight", f"{parts.HEAD}.weight")


class Place(NamedTuple):
    """Of a linear layer."""

    group: tuple[Matrix, ...]
    shard: int
    expert: int


class Names:
    """Experts may come one by one or stacked, whichever way the checkpoint has them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        groups: Iterable[tuple[Matrix, ...]],
        others: Mapping[str, Sequence[int]],
        tied: bool,
    ) -> None:
        """`others` has the shapes of the tables and the vectors."""
        self._checkpoint, self._tied = checkpoint, tied
        self.places: dict[str, Place] = {}
        self._shapes = {name: tuple(shape) for name, shape in others.items()}
        self._stacks: dict[str, tuple[tuple[Matrix, ...], str]] = {}
        for group in groups:
            for shard, matrix in enumerate(group):
                keys = {"weight": matrix.shape} | ({"bias": matrix.shape[:1]} if matrix.bias else {})
                for expert, one in enumerate(matrix.each_expert()):
                    self.places |= {f"{one.name}.{key}": Place(group, shard, expert) for key in keys}
                    self._shapes |= {f"{one.name}.{key}": shape for key, shape in keys.items()}
            if group[0].experts:
                stem = group[0].name.replace("*.gate_", "gate_up_").replace("*.", "")
                self._stacks[stem] = group, "weight"
                self._stacks |= {f"{stem}_bias": (group, "bias")} if group[0].bias else {}
        self._modules = {name.rpartition(".")[0] for name in (*self._shapes, *self._stacks)}
        self._unused_parts = set(map(_part, checkpoint.tensors.stored_names)) - set(map(_part, self._shapes))

    def pieces(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Checks one of a trainer's tensors, and returns views of it under the decoder's names."""
        own = own_name(name)
        if own not in self._shapes and own not in self._stacks:
            if self._is_unused(own):
                return []
            near = get_close_matches(own, self._examples(), 1, 0)
            raise ValueError(f"{self._checkpoint.name} has no weight {name!r}; the nearest name is {near[0]!r}.")
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS or tensor.is_meta:
            found = f"{tensor.dtype} on {tensor.device}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"{name} is {found}; expected a tensor of bfloat16, float16 or float32 values.")
        tensor = tensor.detach()
        if own in self._stacks:
            found_pieces = self._unstacked(name, tensor, *self._stacks[own])
        else:
            _check_shape(name, tensor, self._shapes[own])
            found_pieces = [(each, tensor) for each in (_ENDS if self._tied and own in _ENDS else [own])]
        if not all(map(math.isfinite, torch.stack(torch.aminmax(tensor)).tolist())):
            raise ValueError(f"{name} holds NaN or infinity.")
        return found_pieces

    def _unstacked(self, name: str, tensor: Tensor, group: tuple[Matrix, ...], key: str) -> list[tuple[str, Tensor]]:
        """`Stack` says how the layouts differ."""
        checkpoint, experts, (n, k) = self._checkpoint, group[0].experts, group[0].shape
        routings = (layer.feed_forward.routing for layer in checkpoint.description.layers)
        gpt_oss, outputs = any(routing and routing.stacked for routing in routings), len(group) * n
        if key == "bias":
            _check_shape(name, tensor, (experts, outputs))
        else:
            # transformers transposes some files' stacks as it loads them, so the shape decides where it can.
            shapes = [(experts, outputs, k), (experts, k, outputs)]
            transposed = Stack(checkpoint.tensors, group, checkpoint.reader, gpt_oss).is_transposed
            transposed &= outputs == k or tuple(tensor.shape) != shapes[0]
            _check_shape(name, tensor, shapes[transposed])
            tensor = tensor.mT if transposed else tensor
        shards = [tensor[:, i :: len(group)] if gpt_oss else tensor[:, i * n : (i + 1) * n] for i in range(len(group))]
        return [
            (f"{matrix.name.replace('*', str(expert))}.{key}", shard[expert])
            for expert in range(experts)
            for matrix, shard in zip(group, shards, strict=True)
        ]

    def _is_unused(self, own: str) -> bool:
        """Whether it is in a part of the checkpoint that the decoder does not run, such as a vision tower."""
        stored_alone = own in self._checkpoint.tensors and own.rpartition(".")[0] not in self._modules
        return stored_alone or _part(own) in self._unused_parts

    def _examples(self) -> list[str]:
        """Few enough names to compare quickly, however many experts there are."""
        firsts = (name for name in self._shapes if name not in self.places or not self.places[name].expert)
        return [*firsts, *self._stacks]


def _part(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has the shape {list(tensor.shape)}; expected {list(shape)}.")
