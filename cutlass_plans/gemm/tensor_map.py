"""The descriptions that TMA needs of each operand. `csrc/producer.cuh` and `csrc/epilogue_stream.cuh` index them."""

import ctypes
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TypeAlias

from cuda.bindings import driver

from ..runtime.launch import checked, on_device
from ..weights.encoding import K_BLOCK, TILE_ROWS, round_up
from ..weights.packing import Form
from .params import TensorMap
from .spec import FP8_COLUMNS
from .tiles import STAGED_TOKENS, Tile

Map: TypeAlias = "ctypes.Array[ctypes.c_uint64]"

_UNUSED = TensorMap()
_TYPES = {2: "CU_TENSOR_MAP_DATA_TYPE_BFLOAT16", 4: "CU_TENSOR_MAP_DATA_TYPE_UINT32"}
_SWIZZLES = {0: "CU_TENSOR_MAP_SWIZZLE_NONE", 64: "CU_TENSOR_MAP_SWIZZLE_64B", 128: "CU_TENSOR_MAP_SWIZZLE_128B"}


def has_box_per_k_block(form: Form, tile: Tile) -> bool:
    """Whether swizzled operands are copied one K block at a time, and not a whole stage at once.

    One box for a stage needs an axis of K blocks, on which a short last block would run past the end of its row. And
    the two blocks of a pair each copy half of the tokens, which do not lie together over several K blocks.
    """
    return (form.in_features % K_BLOCK != 0 and not tile.fp8) or tile.pair > 1


def map_x(device: int, address: int, tokens: int, stride: int, form: Form, tile: Tile, tile_tokens: int) -> Map:
    """To TMA, two FP8 inputs are one in BF16."""
    per_element = 2 if tile.fp8 else 1
    columns = round_up(form.in_features, FP8_COLUMNS) // 2 if tile.fp8 else form.in_features
    box = (tile_tokens // tile.pair, 0 if has_box_per_k_block(form, tile) else tile.k_blocks // per_element)
    return _map_bf16(device, address, tokens, columns, stride // per_element, *box)


def map_weight(device: int, codes: int, scales: int, form: Form, tile: Tile) -> tuple[Map, Map]:
    encoding, rows = form.encoding, form.rows * max(form.experts, 1)
    if encoding.format == "bf16":
        box_k_blocks = 0 if has_box_per_k_block(form, tile) else tile.k_blocks
        return _map_bf16(device, codes, rows, form.in_features, form.columns, tile.rows, box_k_blocks), _UNUSED
    row_tiles, box_tiles = rows // TILE_ROWS, tile.rows // TILE_ROWS
    words = TILE_ROWS * K_BLOCK * encoding.code_bits // 32
    axes = [(form.k_blocks, words, tile.k_blocks), (row_tiles, words * form.k_blocks, box_tiles)]
    if encoding.for_fp8 and encoding.element == "e4m3":  # `wgmma` needs a K block's rows at one stride
        axes.reverse()
    sizes, strides, box = zip(*axes, strict=True)
    code_map = encode_tensor_map(device, codes, 4, (words, *sizes), strides, (words, *box))
    if not encoding.scale_bytes:
        return code_map, _UNUSED
    line, box = TILE_ROWS * encoding.scale_bytes // 4 * form.records, (tile.scale_words(encoding), box_tiles, 1)
    return code_map, encode_tensor_map(device, scales, 4, (line, row_tiles, 1), (line, line * row_tiles), box)


def map_out(device: int, address: int, tokens: int, stride: int, form: Form) -> Map:
    """Element (column, i, end) is that of token `end - STAGED_TOKENS + i`. The kernel never asks for a negative one."""
    columns = 32 if form.gate else 64
    sizes, box = (form.out_features, STAGED_TOKENS, tokens + 1), (columns, STAGED_TOKENS, 1)
    return encode_tensor_map(device, address - 2 * STAGED_TOKENS * stride, 2, sizes, (stride, stride), box, 2 * columns)


def _map_bf16(device: int, address: int, rows: int, columns: int, stride: int, box_rows: int, k_blocks: int) -> Map:
    """A box has `k_blocks`. With 0 it has one, and the map has no axis of K blocks."""
    sizes = (K_BLOCK, rows, columns // K_BLOCK) if k_blocks else (columns, rows, 1)
    return encode_tensor_map(device, address, 2, sizes, (stride, K_BLOCK), (K_BLOCK, box_rows, k_blocks or 1), 128)


@lru_cache(maxsize=1 << 14)
def encode_tensor_map(
    device: int,
    address: int,
    element_bytes: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int = 0,
) -> Map:
    """Axes run from the innermost, which has no stride. All is counted in elements."""
    with on_device(device):
        result = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, _TYPES[element_bytes]),
            len(sizes),
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride * element_bytes) for stride in strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, _SWIZZLES[swizzle]),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    encoded = checked(result, f"describing a tensor of {sizes[::-1]} to TMA")
    tensor_map = TensorMap.from_buffer_copy(TensorMap.from_address(encoded.getPtr()))
    return without_driver_fault(tensor_map, element_bytes, sizes, strides, _driver_version())


def without_driver_fault(
    tensor_map: Map, element_bytes: int, sizes: Sequence[int], strides: Sequence[int], driver_version: int
) -> Map:
    """Drivers up to CUDA 13.1 may set bit 85 for a tensor under 128 KiB, and Blackwell then accesses memory outside it.

    CUTLASS and Triton clear the bit likewise. Hopper ignores it.
    """
    last = sum((size - 1) * stride for size, stride in zip(sizes, (1, *strides), strict=True))
    if driver_version <= 13010 and (last + 1) * element_bytes < 128 << 10:
        tensor_map[1] &= ~(1 << 85 - 64)
    return tensor_map


@cache
def _driver_version() -> int:
    return int(checked(driver.cuDriverGetVersion(), "reporting its version"))
