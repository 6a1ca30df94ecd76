"""What every quantizer's reader does, and the pieces that several formats share."""

import math
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.weights import Encoding, Weight, ZeroPoints

from ..architectures.parts import Matrix
from ..errors import CheckpointError
from ..settings import Settings
from .tensors import FLOATS, SCALAR, Module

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
    wants_fp8_cache = False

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
        if not possible or matrix.role != "projection" or matches(self.ignored(), matrix.name):
            return PLAIN
        return possible[0]

    def scheme(self, module: Module) -> Scheme:
        """Checks the headers of a layer that has no plain weight."""
        module.expect("weight", FLOATS, module.shape)
        return PLAIN

    def weight(self, module: Module, device: torch.device) -> Weight:
        """Reads a layer that `scheme` has accepted."""
        raise NotImplementedError


def matches(patterns: Iterable[str], name: str) -> bool:
    """Whether a `re:` pattern matches the module, or a name or glob does any run of its parts."""
    for pattern in patterns:
        try:
            found = re.match(pattern[3:], name) if pattern[:3] == "re:" else fnmatchcase(f".{name}.", f"*.{pattern}.*")
        except re.error as error:
            raise CheckpointError(f"The quantization config has the invalid pattern {pattern!r}: {error}") from None
        if found:
            return True
    return False


def as_bfloat16(tensor: Tensor) -> Tensor:
    """Float16 is overwritten: a second copy of an embedding would be a large part of a 4-bit model."""
    if tensor.dtype != torch.float16:
        return tensor.bfloat16()
    for chunk in tensor.view(-1).split(_CAST_CHUNK):
        chunk.view(torch.bfloat16).copy_(chunk.bfloat16())
    return tensor.view(torch.bfloat16)


def int4_encoding(module: Module, scales_key: str, groups: int, zero_points: ZeroPoints) -> Encoding:
    k = module.shape[1]
    if k % groups or (groups > 1 and k // groups % 32):
        module.refuse(scales_key, f"has {groups} groups for {k} inputs; expected groups of a multiple of 32, or one")
    return Encoding.int4(k // groups, k, zero_points)


def int4_group(config: Settings) -> int | None:
    """The config's `group_size`; None for a whole row."""
    group = config.integer("group_size", 128, least=-1)
    if group > 0 and group % 32:
        config.refuse("group_size", "a multiple of 32, or -1 for a whole row")
    return group if group > 0 else None


def group_index(module: Module, key: str, groups: int, device: torch.device) -> Tensor | None:
    if key not in module:
        return None
    index, k = module.read(key, device), module.shape[1]
    in_order = (torch.arange(k, device=device) // (k // groups)).to(index.dtype)
    if torch.equal(index, in_order) or (index == -1).all():  # -1 is compressed-tensors' mark for "never set"
        return None
    if not torch.equal(index.sort().values, in_order):
        module.refuse(key, f"must give each of the {groups} groups {k // groups} inputs")
    return index


def check_groups(module: Module, key: str, group: int) -> int:
    """The groups in a row."""
    if module.shape[1] % group:
        module.refuse(key, f"cannot hold {module.shape[1]} inputs; its format needs a multiple of {group}")
    return module.shape[1] // group


def nvfp4_scheme(module: Module, codes: str, tensor_scale: str, input_scale: str) -> Scheme:
    n, k = module.shape
    module.expect(codes, [torch.uint8], (n, k // 2))
    module.expect("weight_scale", [torch.float8_e4m3fn], (n, check_groups(module, codes, 16)))
    module.expect(tensor_scale, FLOATS, *SCALAR)
    return Scheme(Encoding("nvfp4"), fp4_inputs=module.optional(input_scale, FLOATS, *SCALAR))


def nvfp4_weight(
    module: Module, codes: str, tensor_scale: str, input_scale: str, device: torch.device, divisors: bool
) -> Weight:
    """With `divisors`, the two scales are stored as their reciprocals."""

    def factor(key: str) -> float:
        value = module.tensors.read_unchecked(module.path(key), torch.device("cpu")).float()
        return (1 / value if divisors else value).item()

    scale = factor(tensor_scale)
    if not math.isfinite(scale) or (divisors and not scale):
        module.refuse(tensor_scale, f"is {'zero, ' if divisors else ''}NaN or infinite")
    return Weight(
        "nvfp4",
        module.read(codes, device),
        module.read("weight_scale", device),
        row_scale=torch.full([1], scale, dtype=torch.float32, device=device),
        # Calibration may never have reached the layer. That matters only to FP4 activations, which check.
        input_scale=factor(input_scale) if input_scale in module else None,
    )


def fp8_scheme(module: Module) -> Scheme:
    n = module.shape[0]
    module.expect("weight", [torch.float8_e4m3fn], module.shape)
    module.expect("weight_scale", FLOATS, (n, 1), (n,), *SCALAR)
    module.optional("input_scale", FLOATS, *SCALAR)  # the activations stay BF16
    return Scheme(Encoding("fp8"))


def fp8_weight(module: Module, device: torch.device) -> Weight:
    return Weight("fp8", module.read("weight", device), row_scale=module.read("weight_scale", device).float().flatten())
