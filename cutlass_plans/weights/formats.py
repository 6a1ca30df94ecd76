"""The one table of weight formats. Checking, dequantizing, packing, sampling and the emitter all read it."""

from typing import NamedTuple

import torch

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Format(NamedTuple):
    """A weight is its code times the scale of the code's group. A uint8 scale is E8M0, which means 2^(byte - 127)."""

    element: str  # the type of a code, by its name in CUTLASS's `DataType`
    policy: str  # the struct of csrc/formats.cuh that dequantizes it
    code_bits: int
    code_type: torch.dtype  # of the tensor that holds the codes
    scale_types: tuple[torch.dtype, ...] = ()  # that a `Weight` may have; none if the format has no groups
    group: int = 0  # inputs that share a scale; 0 if there are no groups, or if each weight has a size of its own
    packed_scale_bytes: int = 0  # of one scale, after `recoding.py`


FORMATS = {
    "bf16": Format("bf16", "Bf16", 16, torch.bfloat16),
    "fp8": Format("e4m3", "Fp8", 8, torch.float8_e4m3fn),
    "fp8_block": Format("e4m3", "Fp8Block", 8, torch.float8_e4m3fn, (torch.float32, torch.bfloat16), 128, 4),
    "nvfp4": Format("e2m1", "Nvfp4", 4, torch.uint8, (torch.float8_e4m3fn,), 16, 1),
    "mxfp4": Format("e2m1", "Mxfp4", 4, torch.uint8, (torch.uint8,), 32, 1),
    "int4": Format("u4", "Int4", 4, torch.uint8, _FLOATS, 0, 2),
}

FP4_GROUP = {name: format.group for name, format in FORMATS.items() if format.element == "e2m1"}
INT4_GROUPS = (128, 64, 32)  # that kernels are compiled for
