"""The layout in which FP4 tensor cores read both operands: row-major codes, and swizzled block scales.

Scales lie in zero-padded tiles of 128 rows by 4 blocks, 512 bytes each, row of tiles after row of tiles. In its tile,
row r and block b are at byte `16 * (r % 32) + 4 * (r // 32) + b`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .encoding import ceil_div
from .formats import FORMATS
from .recoding import Recoded, fold_signs
from .weight import Weight

_ORDER = (0, 3, 2, 1, 4)  # of: row of tiles, r // 32, r % 32, tile, b. It is its own inverse.


def swizzle(scales: Tensor) -> Tensor:
    """Bytes [rows, blocks] -> the flat layout."""
    scales = pad(scales, (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    return scales.reshape(len(scales) // 128, 4, 32, scales.shape[1] // 4, 4).permute(_ORDER).flatten()


def unswizzle(swizzled: Tensor, rows: int, blocks: int) -> Tensor:
    down, across = ceil_div(rows, 128), ceil_div(blocks, 4)
    return swizzled.view(down, across, 32, 4, 4).permute(_ORDER).reshape(128 * down, 4 * across)[:rows, :blocks]


def swizzled_bytes(rows: int, blocks: int) -> int:
    return 512 * ceil_div(rows, 128) * ceil_div(blocks, 4)


def recode(weight: Weight) -> Recoded:
    """Codes and scales stay as they are, except that the tensor cores' E4M3 has no sign."""
    assert weight.scales is not None
    codes, scales = weight.codes, weight.scales.view(torch.uint8)
    if weight.format == "nvfp4":
        codes, scales = fold_signs(codes, scales), scales & 0x7F
    return Recoded(codes, scales, torch.ones(len(codes), dtype=torch.float32, device=codes.device)).times(
        weight.row_scale
    )


def read_operand(format: str, codes: Tensor, swizzled: Tensor) -> Weight:
    """The matrix that an operand's codes and swizzled scales stand for."""
    scales = unswizzle(swizzled, len(codes), 2 * codes.shape[1] // FORMATS[format].group).contiguous()
    return Weight(format, codes, scales.view(FORMATS[format].scale_types[0]))
