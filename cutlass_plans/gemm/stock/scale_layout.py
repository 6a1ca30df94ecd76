"""The layout in which Blackwell's tensor cores read block scales.

Scales lie in zero-padded tiles of 128 rows by 4 blocks, 512 bytes each, row of tiles after row of tiles. In its tile,
row r and block b are at byte `16 * (r % 32) + 4 * (r // 32) + b`.
"""

from torch import Tensor
from torch.nn.functional import pad

from ...weights.encoding import ceil_div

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
