"""Recoded weights for FP8 tensor cores, whose operand must hold each weight with its scale in E4M3's range.

`to_fp8` follows `recoding.py`'s `recode`, and `fp8_operand` is the reference of `csrc/formats_fp8.cuh`.
"""

import torch
from torch import Tensor

from .encoding import Encoding
from .formats import FP4_GROUP
from .quantization import encode_e2m1, round_to_e2m1
from .recoding import Recoded, dequantize, fp4_scale_bits, int4_values
from .weight import decode_e2m1, decode_e8m0, join_nibbles, split_nibbles

# An FP4 block's scale is stored as the E4M3 byte of half of it, which is the block's least magnitude. These are the
# bytes of 32, so that 6 times the scale is finite, and of the least normal number.
_MOST_HALF, _LEAST_HALF = 0x60, 0x08
_FP4_GAIN = 2.0**7  # a weight in E4M3 over the same weight as `csrc/formats.cuh` makes it in BF16


def to_fp8(recoded: Recoded, encoding: Encoding) -> Recoded:
    """A power of two moves from each row's scales to its column scale. FP8 codes are in range as they are."""
    if encoding.format in FP4_GROUP:
        return _fp4_to_fp8(recoded, encoding)
    return _int4_to_fp8(recoded, encoding) if encoding.format == "int4" else recoded


def bf16_operand(codes: Tensor, scales: Tensor | None, encoding: Encoding) -> Tensor:
    """The bfloat16 rows that BF16 inputs are multiplied by."""
    if scales is None or encoding.format not in FP4_GROUP:
        return dequantize(codes, scales, encoding)
    return dequantize(codes, _ordinary_scales(scales, encoding), encoding) * _FP4_GAIN


def fp8_operand(codes: Tensor, scales: Tensor | None, encoding: Encoding) -> Tensor:
    """The rows that FP8 inputs are multiplied by. NVFP4 and INT4 are rounded to E4M3, and the others are exact."""
    if scales is None or encoding.format in FP4_GROUP:
        values = bf16_operand(codes, scales, encoding)
    elif encoding.format == "int4":  # the kernel computes in FP16
        values = int4_values(codes, scales.view(torch.bfloat16).half(), encoding).half()
    else:  # a block's scale multiplies its sums, in float32
        factors = (scales.view(torch.bfloat16).float() * 2.0**-120).unflatten(1, (-1, 2)).sum(2)
        factors = factors.repeat_interleave(encoding.group, 1)[:, : codes.shape[1]]
        return codes.view(torch.float8_e4m3fn).float() * factors
    return values.to(torch.float8_e4m3fn).bfloat16()


def _fp4_to_fp8(recoded: Recoded, encoding: Encoding) -> Recoded:
    """A scale becomes `eeeemmmr`: half of it in E4M3, and whether 1.5 times it is 5 codes further on, and not 4.

    A block whose scale is less than about 2^-11 of its row's largest is rounded again, to the least scale that fits.
    """
    assert recoded.scales is not None
    blocks = recoded.codes.unflatten(1, (-1, encoding.group // 2))
    used = (blocks & 0x77).amax(-1) > 0  # the scale of a block of zeros may be anything
    steps = (fp4_scale_bits(recoded.scales, encoding.format) >> 4) * used  # 8 times the exponent, plus the mantissa
    exponent = (steps.amax(1, keepdim=True) + 7) // 8
    half = steps - 8 * exponent + _MOST_HALF
    if (small := used & (half < _LEAST_HALF)).any():
        below = half[small, None] - _LEAST_HALF
        ratio = (8 + below % 8) * decode_e8m0(below // 8 + 124)  # of the block's scale to the least one
        values = decode_e2m1(split_nibbles(blocks[small])) * ratio
        blocks = blocks.index_put((small,), join_nibbles(encode_e2m1(round_to_e2m1(values.abs()), values.signbit())))
    half = half.clamp(min=_LEAST_HALF)
    scales = (2 * half + ((half % 8 >= 1) & (half % 8 <= 5))).to(torch.uint8)
    # The row's scales were at most 2^(exponent - 253), and are now at most 2^6.
    return Recoded(blocks.flatten(1), scales, recoded.column_scale).times(decode_e8m0(exponent - 132))


def _ordinary_scales(scales: Tensor, encoding: Encoding) -> Tensor:
    """`eeeemmmr` -> the byte that `recoding.py` has for the BF16 `01111eee emmm0000`."""
    return scales >> 1 | 0x80 if encoding.format == "nvfp4" else scales >> 4 | 0xF0


def _int4_to_fp8(recoded: Recoded, encoding: Encoding) -> Recoded:
    """No weight of a row is then above 256."""
    assert recoded.scales is not None
    fields = recoded.scales.view(torch.bfloat16).float().unflatten(1, (-1, 1 if encoding.zero_points == "none" else 2))
    scale, second = fields[..., 0].abs(), fields[..., -1]
    if encoding.zero_points == "integer":
        largest = scale * (7.5 + (second - 135.5).abs())
    else:
        largest = 8 * scale + second.abs() * (encoding.zero_points == "float")
    exponent = (largest.amax(1).view(torch.int32) >> 23).clamp(min=16)  # of the float32, with its bias of 127
    scaled = fields[..., :1] if encoding.zero_points == "integer" else fields
    scaled *= decode_e8m0(261 - exponent)[:, None, None]
    scales = fields.bfloat16().flatten(1).view(torch.uint8)
    return recoded._replace(scales=scales).times(decode_e8m0(exponent - 7))
