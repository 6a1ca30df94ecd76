"""What every quantizer's reader does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.weights import Encoding, Weight

from ..architectures.parts import Matrix
from ..settings import Settings
from .patterns import matches_layer
from .tensors import FLOATS, Module

_CAST_CHUNK = 1 << 22


class Scheme(NamedTuple):
    """How a matrix is stored, as far as the configs and the tensors' headers tell."""

    encoding: Encoding
    act_order: bool = False
    fp4_inputs: bool = False  # the quantizer meant its input to be quantized too

    def __str__(self) -> str:
        return self.encoding.name + " act-order" * self.act_order + " W4A4" * self.fp4_inputs


PLAIN = Scheme(Encoding("bf16"))


Linear = tuple[Weight, Tensor | None]  # a linear layer's weight and bias


class Reader:
    """Reads a checkpoint with no quantized layers. A quantizer's subclass is asked only about those that are."""

    quantizer = "transformers"
    input_scale_name = "input_scale"
    cache: str | None = None  # see `declared_cache`
    fp8_blocks: Sequence[tuple[int, int]] = ()  # the outputs and inputs that may share an FP8 scale

    def __init__(self, config: Settings) -> None:
        """Refuses a config that cannot give the right answer."""

    def possible(self, matrix: Matrix) -> list[Scheme]:
        """Every quantized scheme that the config allows, for when there are no headers."""
        return []

    def ignored(self) -> list[str]:
        return []

    def predicted(self, matrix: Matrix) -> Scheme:
        """The likeliest scheme, for when there are no headers."""
        possible = self.possible(matrix)
        if not possible or matrix.role != "projection" or matches_layer(self.ignored(), matrix.name):
            return PLAIN
        return possible[0]

    def scheme(self, module: Module) -> Scheme:
        """Checks the headers of a layer that has no plain weight."""
        module.expect("weight", FLOATS, module.shape)
        return PLAIN

    def weight(self, module: Module, device: torch.device) -> Weight:
        """Reads a layer that `scheme` has accepted."""
        raise NotImplementedError


def as_bfloat16(tensor: Tensor) -> Tensor:
    """Float16 is overwritten: a second copy of an embedding would be a large part of a 4-bit model."""
    if tensor.dtype != torch.float16:
        return tensor.bfloat16()
    for chunk in tensor.view(-1).split(_CAST_CHUNK):
        chunk.view(torch.bfloat16).copy_(chunk.bfloat16())
    return tensor.view(torch.bfloat16)


def check_groups(module: Module, key: str, group: int) -> int:
    """The groups in a row."""
    if module.shape[1] % group:
        module.refuse(key, f"cannot hold {module.shape[1]} inputs; its format needs a multiple of {group}")
    return module.shape[1] // group
