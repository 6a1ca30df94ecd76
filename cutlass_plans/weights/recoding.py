"""Each format's scales as our kernels load them, and the BF16 values that the kernels make of codes and scales.

`recode` runs once, before tiling. `dequantize` is the reference of `csrc/formats.cuh`, to the bit.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .encoding import Encoding, ceil_div
from .weight import Weight, decode_e2m1, decode_e8m0, split_nibbles


class Recoded(NamedTuple):
    codes: Tensor  # [N, *]: bytes, but bfloat16 for BF16
    scales: Tensor | None  # uint8 [N, *]
    column_scale: Tensor | None  # float32 [N]: the epilogue's factor, which restores what the scales leave out

    def times(self, row_scale: Tensor | None) -> "Recoded":
        """With a `Weight`'s row_scale in the epilogue's factor."""
        if row_scale is None:
            return self
        factor = row_scale.to(self.codes.device, torch.float32).flatten().expand(len(self.codes))
        return self._replace(column_scale=factor if self.column_scale is None else factor * self.column_scale)


def recode(weight: Weight) -> Recoded:
    if weight.scales is None:
        recoded = Recoded(weight.codes if weight.format == "bf16" else weight.codes.view(torch.uint8), None, None)
    else:
        recoded = _CODECS[weight.format].recode(weight, weight.scales)
    return recoded.times(weight.row_scale)


def dequantize(codes: Tensor, scales: Tensor | None, encoding: Encoding) -> Tensor:
    """Recoded rows -> the bfloat16 operand of the tensor cores."""
    if scales is None:
        return codes if encoding.format == "bf16" else codes.view(torch.float8_e4m3fn).bfloat16()
    return _CODECS[encoding.format].dequantize(codes, scales, encoding).bfloat16()


def fold_signs(codes: Tensor, e4m3: Tensor) -> Tensor:
    """NVFP4 codes that take over their block scale's sign (bit 7 flips bits 3 and 7), or its being zero."""
    both_signs, keep = (e4m3 >> 7) * 0x88, (e4m3 & 0x7F).clamp(max=1)
    return ((codes.unflatten(1, (-1, 8)) ^ both_signs[..., None]) * keep[..., None]).flatten(1)


def fp4_scales(scales: Tensor, format: str) -> Tensor:
    """The float32 factor by which a kernel multiplies the E2M1 values of a block, from the block's recoded scale."""
    return fp4_scale_bits(scales, format).view(torch.bfloat16).float() * 2.0**-126


def fp4_scale_bits(scales: Tensor, format: str) -> Tensor:
    """The BF16 that a kernel makes of a recoded scale, as int16."""
    return (scales.short() << 4) | 0x7000 if format == "nvfp4" else scales.short() << 7


def _recode_nvfp4(weight: Weight, scales: Tensor) -> Recoded:
    """A scale becomes unsigned E5M3 with a bias of 22 and no subnormals.

    A kernel makes 2^-126 of a code's value and 2^119 of such a scale's, which leaves 2^7 for the epilogue.
    """
    e4m3 = scales.view(torch.uint8)
    magnitudes = torch.arange(128, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().clamp(min=2**-9)
    e5m3 = (magnitudes * 2.0**119).bfloat16().view(torch.int16) >> 4  # BF16: 0 111 eeeee mmm 0000
    recoded = e5m3.to(weight.device, torch.uint8)[(e4m3 & 0x7F).int()]
    row_scale = torch.full((len(e4m3),), 2.0**7, dtype=torch.float32, device=weight.device)
    return Recoded(fold_signs(weight.codes, e4m3), recoded, row_scale)


def _recode_mxfp4(weight: Weight, e8m0: Tensor) -> Recoded:
    """Exponents become relative to the row's largest, which is stored as BF16's largest, 2^127.

    A kernel makes 2^-126 of a code's value, and in BF16 no absolute scale above 2 could make up for that.
    """
    used = (weight.codes & 0x77).unflatten(1, (-1, 16)).amax(-1) > 0  # the scale of a block of zeros may be anything
    exponents = e8m0.short() * used
    largest = exponents.amax(1, keepdim=True)
    relative = (exponents + 254 - largest).clamp(min=0).to(torch.uint8)
    return Recoded(weight.codes, relative, decode_e8m0(largest.flatten()) / 2)


def _dequantize_fp4(codes: Tensor, scales: Tensor, encoding: Encoding) -> Tensor:
    factors = fp4_scales(scales, encoding.format)
    return (decode_e2m1(split_nibbles(codes)).view(*factors.shape, -1) * factors[..., None]).flatten(1)


def _recode_int4(weight: Weight, scales: Tensor) -> Recoded:
    """For each group a BF16 scale and, with zero points, a second BF16 value. A kernel makes 128 + q of a code q."""
    fields = [scales.bfloat16()]
    if weight.zeros is not None:
        zeros = weight.zeros.float()
        # BF16 holds 128 + z exactly only for a whole z. Any other becomes a term that is added after scaling.
        fields.append(((8 - zeros) * scales if weight.zeros.is_floating_point() else 128 + zeros).bfloat16())
    compiled = weight.encoding.group_size
    by_group = torch.stack(fields, -1).repeat_interleave(ceil_div(weight.group_size, compiled), 1)
    return Recoded(weight.codes, by_group[:, : ceil_div(weight.shape[1], compiled)].flatten(1).view(torch.uint8), None)


def _dequantize_int4(codes: Tensor, scales: Tensor, encoding: Encoding) -> Tensor:
    return int4_values(codes, scales.view(torch.bfloat16), encoding)


def int4_values(codes: Tensor, fields: Tensor, encoding: Encoding) -> Tensor:
    """In float32, from each group's recoded fields."""
    nibbles = split_nibbles(codes)
    fields = fields.float().unflatten(1, (-1, 1 if encoding.zero_points == "none" else 2))
    fields = fields.repeat_interleave(encoding.group_size, 1)[:, : nibbles.shape[1]]
    scale, second = fields[..., 0], fields[..., -1]
    values = (nibbles.float() + 128 - (second if encoding.zero_points == "integer" else 136)) * scale
    return values + second if encoding.zero_points == "float" else values


def _recode_fp8_block(weight: Weight, scales: Tensor) -> Recoded:
    """A scale becomes relative to the row's largest, and the sum of two BF16 values, which hold 16 of its bits.

    Both are stored times 2^120, since a kernel makes 2^-120 of a code's value.
    """
    largest = scales.float().abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    relative = scales / largest * 2.0**120
    high = relative.bfloat16()
    low = relative - high
    low *= low.abs() > relative.abs() * 2.0**-15  # so that float32 holds the sum that a kernel's FMA rounds
    fields = torch.stack([high, low.bfloat16()], -1).flatten(1)
    return Recoded(weight.codes.view(torch.uint8), fields.view(torch.uint8), largest.flatten())


def _dequantize_fp8_block(codes: Tensor, scales: Tensor, encoding: Encoding) -> Tensor:
    values = codes.view(torch.float8_e4m3fn).float()
    fields = (scales.view(torch.bfloat16).float() * 2.0**-120).unflatten(1, (-1, 2))
    high, low = fields.repeat_interleave(encoding.group, 1)[:, : values.shape[1]].unbind(2)
    return values * high + (values * low).bfloat16()


class _Codec(NamedTuple):
    recode: Callable[[Weight, Tensor], Recoded]  # is given the weight and its scales
    dequantize: Callable[[Tensor, Tensor, Encoding], Tensor]  # gives the values before their last rounding to BF16


_CODECS = {
    "fp8_block": _Codec(_recode_fp8_block, _dequantize_fp8_block),
    "nvfp4": _Codec(_recode_nvfp4, _dequantize_fp4),
    "mxfp4": _Codec(_recode_mxfp4, _dequantize_fp4),
    "int4": _Codec(_recode_int4, _dequantize_int4),
}
