"""Each format's scales as the kernels want them, and the BF16 values that the kernels make of them.

`recode` runs once, before tiling. `widen` is the definition of `csrc/formats.cuh`, to the bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .encoding import Encoding, ceil_div
from .weight import Weight, decode_e2m1, decode_e8m0, split_nibbles


class Recoded(NamedTuple):
    codes: Tensor  # [N, *]: bytes, but bfloat16 for BF16
    scales: Tensor | None  # uint8 [N, *]
    column_scale: Tensor | None  # float32 [N]: the epilogue's factor, which restores what widening left out


def recode(weight: Weight) -> Recoded:
    if weight.scales is None:
        codes = weight.codes if weight.format == "bf16" else weight.codes.view(torch.uint8)
        recoded = Recoded(codes, None, None)
    elif weight.format == "int4":
        recoded = Recoded(weight.codes, _int4_scales(weight, weight.scales), None)
    else:
        recoded = (_nvfp4 if weight.format == "nvfp4" else _mxfp4)(weight.codes, weight.scales.view(torch.uint8))
    if weight.row_scale is None:
        return recoded
    row_scale = weight.row_scale.to(weight.device, torch.float32).flatten().expand(weight.shape[0])
    restored = row_scale if recoded.column_scale is None else row_scale * recoded.column_scale
    return recoded._replace(column_scale=restored)


def _nvfp4(codes: Tensor, e4m3: Tensor) -> Recoded:
    """A scale becomes unsigned E5M3 with a bias of 22 and no subnormals. Its sign, or its being zero, go to the codes.

    Codes widen to 2^-126 of their value and these scales to 2^119 of theirs, which leaves 2^7 for the epilogue.
    """
    magnitudes = torch.arange(128, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().clamp(min=2**-9)
    e5m3 = (magnitudes * 2.0**119).bfloat16().view(torch.int16) >> 4  # BF16: 0 111 eeeee mmm 0000
    scales = e5m3.to(codes.device, torch.uint8)[(e4m3 & 0x7F).int()]
    both_signs, keep = (e4m3 >> 7) * 0x88, (e4m3 & 0x7F).clamp(max=1)
    blocks = (codes.unflatten(1, (-1, 8)) ^ both_signs[..., None]) * keep[..., None]
    return Recoded(blocks.flatten(1), scales, torch.full((len(codes),), 2.0**7, device=codes.device))


def _mxfp4(codes: Tensor, e8m0: Tensor) -> Recoded:
    """Exponents become relative to the row's largest, which is stored as BF16's largest, 2^127.

    Codes widen to 2^-126 of their value, so no absolute scale above 2 could make up for it in BF16.
    """
    used = (codes & 0x77).unflatten(1, (-1, 16)).amax(-1) > 0  # the scale of a block of zeros may be anything
    exponents = e8m0.short() * used
    largest = exponents.amax(1, keepdim=True)
    relative = (exponents + 254 - largest).clamp(min=0).to(torch.uint8)
    return Recoded(codes, relative, decode_e8m0(largest.flatten()) / 2)


def _int4_scales(weight: Weight, scales: Tensor) -> Tensor:
    """For each group a BF16 scale and, with zero points, a second BF16 value. Codes widen to 128 + q."""
    fields = [scales.bfloat16()]
    if weight.zeros is not None:
        zeros = weight.zeros.float()
        # BF16 holds 128 + z exactly only for a whole z. Any other becomes a term that is added after scaling.
        fields.append(((8 - zeros) * scales if weight.zeros.is_floating_point() else 128 + zeros).bfloat16())
    repeats = ceil_div(weight.group_size, weight.encoding.group_size)
    return torch.stack(fields, -1).repeat_interleave(repeats, 1).flatten(1).view(torch.uint8)


def widen(codes: Tensor, scales: Tensor | None, encoding: Encoding) -> Tensor:
    """Recoded rows -> the bfloat16 operand of the tensor cores."""
    if scales is None:
        return codes if encoding.format == "bf16" else codes.view(torch.float8_e4m3fn).bfloat16()
    nibbles = split_nibbles(codes)
    if encoding.format == "int4":
        fields = scales.view(torch.bfloat16).float().unflatten(1, (-1, 1 if encoding.zero_points == "none" else 2))
        fields = fields.repeat_interleave(encoding.group_size, 1)[:, : nibbles.shape[1]]
        scale, second = fields[..., 0], fields[..., -1]
        values = (nibbles.float() + 128 - (second if encoding.zero_points == "integer" else 136)) * scale
        return (values + second if encoding.zero_points == "float" else values).bfloat16()
    bits = (scales.short() << 4) | 0x7000 if encoding.format == "nvfp4" else scales.short() << 7
    factors = bits.view(torch.bfloat16).float() * 2.0**-126
    return (decode_e2m1(nibbles).view(*factors.shape, -1) * factors[..., None]).flatten(1).bfloat16()
