"""A checkpoint: its description, how each matrix is stored, and the matrices themselves."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cutlass_plans.weights import Weight

from ..architectures import AttentionDescription, describe, parts
from ..architectures.parts import Matrix, Vector
from .cache_scales import find_cache_scale, read_cache_scale
from .files import read_json
from .locate import Location
from .quantizers import find_reader
from .reader import PLAIN, Linear, Scheme, as_bfloat16
from .source import HeadersOnly, TensorSource
from .stacked import Stack
from .tensors import FLOATS, Module, Tensors

# Under q_proj, k_proj and v_proj. They serve quantized attention alone: see `cache_scales.py`.
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "kv_scale", "output_scale", "k_bias", "v_bias")


class Checkpoint:
    """Opening one checks the configs and every header that the model needs. Values are checked as they are read."""

    def __init__(self, name: str, folder: Path | None, config: Mapping[str, Any] | None = None) -> None:
        self.name, self.folder, self._config = name, folder, config
        self.description = describe(self.json("config.json"))
        self.reader = find_reader(self.json)
        self.tensors = Tensors(HeadersOnly({}))
        self._schemes: dict[str, Scheme] = {}

    @staticmethod
    def open(model: str | os.PathLike[str], revision: str | None = None, weights: bool = True) -> "Checkpoint":
        """`model` is a folder or a hub id. Without `weights` none are fetched, and none need be there."""
        location = Location(model, revision)
        return Checkpoint(os.fspath(model), location.folder)._attach(location.tensors(weights))

    @staticmethod
    def in_memory(config: Mapping[str, Any], source: TensorSource, name: str) -> "Checkpoint":
        """One with no folder."""
        return Checkpoint(name, None, config)._attach(source)

    def json(self, name: str) -> dict[str, Any]:
        """One of its files, parsed; empty if there is no such file."""
        if self.folder is None:
            return dict(self._config or {}) if name == "config.json" else {}
        return read_json(self.folder / name)

    @property
    def has_weights(self) -> bool:
        return not isinstance(self.tensors.source, HeadersOnly)

    @property
    def has_headers(self) -> bool:
        return self.has_weights or bool(self.tensors.stored_names)

    @cached_property
    def embedding(self) -> Matrix:
        """Of two tied matrices a file may keep either."""
        embedding = parts.embedding(self.description)
        only_head = not self.tensors.under(embedding.name) and self.tensors.under(parts.HEAD)
        return parts.head(self.description) if self.description.tied_embeddings and only_head else embedding

    @cached_property
    def head(self) -> Matrix:
        """The embedding itself, if they are tied and only one is stored."""
        tied = self.description.tied_embeddings and not self.tensors.under(parts.HEAD)
        return self.embedding if tied else parts.head(self.description)

    @property
    def fused_groups(self) -> list[tuple[Matrix, ...]]:
        """All matrices, those that share an input together."""
        ends = dict.fromkeys((self.embedding, self.head))
        return [*parts.groups(self.description), *((matrix,) for matrix in ends)]

    def schemes(self, matrix: Matrix) -> list[Scheme]:
        """For each expert, or one for a dense matrix. Without headers it is what the configs lead one to expect."""
        if self.has_headers:
            return [self._schemes[matrix.name.replace("*", str(e))] for e in range(max(matrix.experts, 1))]
        if matrix.name not in self._schemes:
            self._schemes[matrix.name] = self.reader.predicted(replace(matrix, name=matrix.name.replace("*", "0")))
        return [self._schemes[matrix.name]] * max(matrix.experts, 1)

    def possible(self, matrix: Matrix) -> list[Scheme]:
        """Every scheme that the matrix, or one of its experts, may turn out to have."""
        found = self.schemes(matrix) if self.has_headers else [PLAIN, *self.reader.possible(matrix)]
        return list(dict.fromkeys(found))

    def read(self, group: Sequence[Matrix], device: torch.device) -> Iterator[list[Linear]]:
        """The matrices of one of `fused_groups`: once for each expert, or once if they are dense."""
        if stack := self._stack(group):
            return stack.read(device)
        experts = zip(*(matrix.each_expert() for matrix in group), strict=True)
        return ([self.read_matrix(matrix, device) for matrix in expert] for expert in experts)

    def read_matrix(self, matrix: Matrix, device: torch.device) -> Linear:
        module = Module(self.tensors, matrix.name, matrix.shape)
        bias = module.read("bias", device) if "bias" in module else None
        if bias is not None and not matrix.bias:
            if bias.any():  # older GPTQ files have zeros for every layer
                module.refuse("bias", "is not zero, but config.json gives this layer no bias")
            bias = None
        if self._schemes[matrix.name] == PLAIN:
            return Weight.dense(as_bfloat16(module.read("weight", device))), bias
        return self.reader.weight(module, device), bias

    def read_vector(self, vector: Vector, device: torch.device) -> Tensor:
        return self.tensors.read(vector.name, device).float().flatten()

    def find_cache_scales(self, layer: int) -> tuple[str | None, ...]:
        """The names of those of a layer's keys and of its values, or None for each that was not calibrated for FP8."""
        if self.reader.cache not in (None, "fp8"):
            return None, None
        attention, module = self.description.layers[layer].attention, f"model.layers.{layer}.self_attn"
        assert isinstance(attention, AttentionDescription)
        return tuple(find_cache_scale(self.tensors, module, x, attention.kv_heads) for x in "kv")

    def read_cache_scales(self, layer: int) -> tuple[Tensor | None, ...]:
        return tuple(read_cache_scale(self.tensors, name) if name else None for name in self.find_cache_scales(layer))

    def _attach(self, source: TensorSource) -> "Checkpoint":
        self.tensors = Tensors(source)
        if self.has_headers:
            for vector in parts.vectors(self.description):
                self.tensors.expect(vector.name, FLOATS, vector.stored_shape or (vector.length,))
            for group in self.fused_groups:
                stack = self._stack(group)
                shared = stack and stack.scheme()
                for one in (one for matrix in group for one in matrix.each_expert()):
                    self._schemes[one.name] = shared or self._checked_scheme(one)
        return self

    def _stack(self, group: Sequence[Matrix]) -> Stack | None:
        if not group[0].experts:
            return None
        routings = (layer.feed_forward.routing for layer in self.description.layers)
        stack = Stack(self.tensors, group, self.reader, any(routing and routing.stacked for routing in routings))
        return stack if stack.is_used else None

    def _checked_scheme(self, matrix: Matrix) -> Scheme:
        """The tensors that are present say how a layer is stored, whatever an ignore list does."""
        module = Module(self.tensors, matrix.name, matrix.shape, set(_CACHE_SCALES))
        present = self.tensors.under(matrix.name)
        if "weight" in module and module.dtype("weight") in FLOATS:
            module.expect("weight", FLOATS, matrix.shape)
            module.known.add(self.reader.input_scale_name)  # of a layer that was left out after calibration
            scheme = PLAIN
        elif "weight" not in module and len(present) > 1 and not self.reader.possible(matrix):
            module.refuse(
                "weight", f"is missing. The layer has {', '.join(present)}, but no quantization_config says how"
            )
        else:
            scheme = self.reader.scheme(module)
        if matrix.bias or "bias" in module:
            module.expect("bias", FLOATS, matrix.shape[:1])
        for key in present:
            if key not in module.known:
                module.refuse(
                    key, f"is unknown in a {scheme.encoding.format} layer; skipping it could change the model"
                )
        return scheme
