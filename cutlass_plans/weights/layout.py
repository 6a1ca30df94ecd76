"""The layout in which our kernels load quantized weights, each way with its inverse. `csrc/formats.cuh` reads it.

Codes lie in tiles of 16 rows by 64 of K, in the order of the A fragment that `mma.sync` and `wgmma` share. For each
16 of K, lane `4g + t` holds four registers of two neighbours along K:

    register 0: row g,     k = 2t, 2t+1        register 2: row g,     k = 2t+8, 2t+9
    register 1: row g + 8, k = 2t, 2t+1        register 3: row g + 8, k = 2t+8, 2t+9

With 4 bits those are one 32-bit word, and a lane's four words of a tile are one 16-byte load. Scales lie in a tensor
of their own, with rows g and g + 8 in the low and the high half of a word.

For FP8 tensor cores, lane `4g + t` instead holds k = 16t to 16t + 15 of both rows, so that it needs one scale for each.
Instruction j takes 8 of them: the even ones in registers 0 and 1, and the odd ones in 2 and 3. With 4 bits a row's 8
are one word, with the even ones in its low half. `gemm/fp8_input.py` puts the activations in the same order of K.
A tile of FP8 codes is what `wgmma` reads from shared memory: 2 by 4 matrices of 8 rows by 16 bytes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .encoding import TILE_ROWS, Encoding

_CHUNK_WORDS = 1 << 21  # bounds the temporaries of a bit permutation to some tens of megabytes


def _fp4_bit(register: int, odd_k: int, bit: int) -> int:
    """Where a bit of a code (mantissa, exponent, exponent, sign) lies in its word; formats.cuh draws it."""
    if register == 3:
        return 16 * odd_k + (4, 0, 1, 3)[bit]
    return (16 * odd_k + (6, 7, 8, 15)[bit] + 3 * register) % 32


_BITS = [(register, odd_k, bit) for register in range(4) for odd_k in range(2) for bit in range(4)]
_FP4_PLACES = [_fp4_bit(*bit) for bit in _BITS]
_INT4_PLACES = [4 * register + 16 * odd_k + bit for register, odd_k, bit in _BITS]
_FP8_PLACES = [8 * byte + bit for byte in (0, 2, 1, 3) for bit in range(8)]  # each register gets a byte of each half

# A row-major tile's axes, and their packed order.
#   4 bits: tile, row half, g, K block, 16 of K, K half, t                     (a byte is a register)
#   8 bits: tile, row half, g, K block, 32 of K, 16 of K, K half, t, odd k     (two 16-byte loads a lane)
# For FP8 tensor cores:
#   4 bits: tile, row half, g, K block, t, j, pair                             (a byte is a pair)
#   8 bits: tile, row half, g, K block, t, j, pair, odd k
_NIBBLES = (4, 2, 4), (0, 3, 2, 6, 4, 5, 1)
_NIBBLES_FOR_FP8 = (4, 2, 4), (0, 3, 2, 4, 5, 1, 6)
_CODE_LAYOUTS = {  # by the type of a code and `for_fp8`: the axes of a K block, the order, and a word's bits
    ("e2m1", False): (*_NIBBLES, _FP4_PLACES),
    ("u4", False): (*_NIBBLES, _INT4_PLACES),
    ("e4m3", False): ((2, 2, 2, 4, 2), (0, 3, 4, 2, 7, 5, 6, 1, 8), _FP8_PLACES),
    ("e2m1", True): (*_NIBBLES_FOR_FP8, _INT4_PLACES),
    ("u4", True): (*_NIBBLES_FOR_FP8, _INT4_PLACES),
    ("e4m3", True): ((4, 2, 4, 2), (0, 3, 1, 5, 7, 2, 4, 6), list(range(32))),
}
# Scales: tile, row half, g, record, word, the two bytes of a half word.
_SCALE_ORDER = (0, 3, 2, 4, 1, 5)


def tile_codes(codes: Tensor, encoding: Encoding) -> Tensor:
    """Row-major bytes, in whole tiles -> int32 [rows / 16, K / 64, words]."""
    block, order, places = _CODE_LAYOUTS[encoding.element, encoding.for_fp8]
    tiles = codes.reshape(len(codes) // TILE_ROWS, 2, 8, -1, *block)
    return _move_bits(tiles.permute(order), places).view(len(tiles), tiles.shape[3], -1)


def untile_codes(words: Tensor, encoding: Encoding) -> Tensor:
    block, order, places = _CODE_LAYOUTS[encoding.element, encoding.for_fp8]
    by_lane = _move_bits(words.view(torch.uint8), _inverse(places)).view(torch.uint8)
    return _unpermute(by_lane, (len(words), 2, 8, words.shape[1], *block), order)


def tile_scales(scales: Tensor, encoding: Encoding) -> Tensor:
    """Row-major bytes, in whole tiles and records -> int32 [rows / 16, words]."""
    axes = _scale_axes(len(scales), scales.shape[1] // encoding.scale_bytes, encoding)
    return scales.reshape(axes).permute(_SCALE_ORDER).reshape(axes[0], -1).view(torch.int32)


def untile_scales(words: Tensor, encoding: Encoding) -> Tensor:
    records = words.shape[1] * 4 // (TILE_ROWS * encoding.scale_bytes)
    return _unpermute(words.view(torch.uint8), _scale_axes(len(words) * TILE_ROWS, records, encoding), _SCALE_ORDER)


def _scale_axes(rows: int, records: int, encoding: Encoding) -> tuple[int, ...]:
    return (rows // TILE_ROWS, 2, 8, records, encoding.scale_bytes // 2, 2)


def _unpermute(packed: Tensor, axes: Sequence[int], order: Sequence[int]) -> Tensor:
    return packed.reshape([axes[axis] for axis in order]).permute(_inverse(order)).reshape(axes[0] * TILE_ROWS, -1)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _move_bits(data: Tensor, places: Sequence[int]) -> Tensor:
    """Moves bit i of every four bytes to bit `places[i]` of an int32, by one table for each byte."""
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    tables = (bits << torch.tensor(places).view(4, 1, 8)).sum(-1).to(data.device, torch.int32)
    source = data.reshape(-1, 4)
    words = torch.zeros(len(source), dtype=torch.int32, device=data.device)
    for chunk, moved in zip(source.split(_CHUNK_WORDS), words.split(_CHUNK_WORDS), strict=True):
        for byte, table in enumerate(tables):
            moved |= table.index_select(0, chunk[:, byte].int())
    return words
