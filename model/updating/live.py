"""The weights of a loaded decoder, by name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Sized
from functools import cached_property

import torch
from torch import Tensor

from cutlass_plans.weights import Gate

from ..architectures import parts
from ..architectures.parts import Matrix, Vector
from ..builder import Builder
from ..decoder import Decoder
from ..layers.building import finish_writes
from ..layers.projection import Projection
from ..spec import ModelSpec, WeightReader
from .names import Names
from .traversal import tensors_in
from .writing import write_bias, write_weights


class LiveWeights(WeightReader):
    """A reader that remembers what it gave to the builder, and so knows where each weight lies."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.missing: set[str] = set()  # of weights that were dropped, or written by an update that then failed
        self._projections: dict[tuple[Matrix, ...], Projection] = {}
        self._tables: dict[str, Tensor] = {}
        self._vectors: dict[str, Tensor] = {}  # as they are stored, before the builder adds an offset or the like
        self._head = (parts.head(spec.checkpoint.description),)

    def projection(
        self, matrices: Sequence[Matrix], gate: Gate | None = None, *, norm: bool = False, top_k: int = 1
    ) -> Projection:
        if (group := tuple(matrices)) not in self._projections:
            self._projections[group] = super().projection(matrices, gate, norm=norm, top_k=top_k)
        return self._projections[group]

    def table(self, matrix: Matrix) -> Tensor:
        name = f"{parts.EMBEDDING if matrix == self.checkpoint.embedding else matrix.name}.weight"
        if name not in self._tables:
            self._tables[name] = super().table(matrix)
        return self._tables[name]

    def head(self, embedding: Tensor) -> Projection:
        if self._head not in self._projections:
            self._projections[self._head] = super().head(embedding)
        return self._projections[self._head]

    def vector(self, vector: Vector) -> Tensor:
        if vector.name not in self._vectors:
            self._vectors[vector.name] = super().vector(vector)
        return self._vectors[vector.name]

    def drop(self) -> list[Tensor]:
        """Returns the matrices' tensors, whose values are now missing. Vectors and biases are too small to matter."""
        self.missing |= {*self._tables, *(name for name in self._names.places if name.endswith(".weight"))}
        weights = (gemm.weight for projection in self._projections.values() for gemm in projection.gemms)
        return [*self._tables.values(), *tensors_in([(weight.codes, weight.scales) for weight in weights])]

    def update(self, decoder: Decoder, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Each tensor is done with before the next is asked for. Those of a list are all checked first."""
        checked: Iterable[list[tuple[str, Tensor]]] = map(self._checked, named_tensors)
        if isinstance(named_tensors, Sized):
            checked = list(checked)
        written: set[str] = set()
        # The layers of a fused group are quantized together, so each waits for the others or for the end.
        waiting: defaultdict[tuple[tuple[Matrix, ...], int], dict[int, Tensor]] = defaultdict(dict)
        for name, tensor in (piece for pieces in checked for piece in pieces):
            self.missing.add(name)
            written.add(name)
            if name not in self._names.places:
                target = self._tables[name] if name in self._tables else self._vectors[name]
                target.copy_(tensor.reshape(target.shape))
                continue
            group, shard, expert = self._names.places[name]
            if name.endswith(".bias"):
                write_bias(self._projections[group], shard, expert, tensor)
                continue
            given = waiting[group, expert]
            is_last = len(given.keys() | {shard}) == len(group)
            given[shard] = tensor.to(self.device, torch.bfloat16, copy=not is_last)
            if is_last:
                write_weights(self._projections[group], expert, waiting.pop((group, expert)))
        for (group, expert), given in waiting.items():
            write_weights(self._projections[group], expert, given)
        if not written.isdisjoint(self._vectors):
            self._derive_from_vectors(decoder)
        finish_writes(self.device)
        self.missing -= written

    @cached_property
    def _names(self) -> Names:
        checkpoint, embedding = self.checkpoint, self._tables[f"{parts.EMBEDDING}.weight"]
        shapes: dict[str, Sequence[int]] = {name: table.shape for name, table in self._tables.items()}
        shapes |= {vector.name: vector.stored_shape or (vector.length,) for vector in self._spec.vectors}
        shared = self._projections[self._head].gemms[0].weight.codes.is_set_to(embedding)
        return Names(checkpoint, self._projections, shapes, tied=shared or checkpoint.head == checkpoint.embedding)

    def _checked(self, pair: tuple[str, Tensor]) -> list[tuple[str, Tensor]]:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"Expected (name, tensor) pairs, as from named_parameters(), not {type(pair).__name__}.")
        pieces = self._names.pieces(*pair)
        for name, tensor in pieces:
            if name.endswith(".layer_scalar") and float(tensor) != float(self._vectors[name]):
                raise ValueError(f"{pair[0]} has changed. It is a constant of the launches, and cannot be updated.")
        return pieces

    def _derive_from_vectors(self, decoder: Decoder) -> None:
        """Only the builder knows what it makes of a vector, so it builds a twin around the same matrices."""
        for old, new in zip(tensors_in(decoder), tensors_in(Builder(self).decoder()), strict=True):
            if old is not new:
                old.copy_(new)
