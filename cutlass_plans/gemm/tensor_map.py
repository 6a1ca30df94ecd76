"""The descriptions that TMA needs of each operand. `csrc/producer.cuh` and `csrc/epilogue_stream.cuh` index them."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache

from cuda.bindings import driver

from ..runtime.launch import checked, on_device
from ..weights.encoding import STEP, TILE_ROWS
from ..weights.packing import Form
from .tiles import STAGED_TOKENS, Tile

UNUSED = b""

_TYPES = {2: "CU_TENSOR_MAP_DATA_TYPE_BFLOAT16", 4: "CU_TENSOR_MAP_DATA_TYPE_UINT32"}
_SWIZZLES = {0: "CU_TENSOR_MAP_SWIZZLE_NONE", 64: "CU_TENSOR_MAP_SWIZZLE_64B", 128: "CU_TENSOR_MAP_SWIZZLE_128B"}


def is_stepwise(form: Form, tile: Tile) -> bool:
    """Whether BF16 operands come a step at a time. With an axis of steps, a short last one would run past its row."""
    return form.in_features % STEP != 0 or tile.pair > 1


def map_x(device: int, address: int, tokens: int, stride: int, form: Form, tile: Tile) -> bytes:
    return _map_bf16(device, address, tokens, stride, form, tile, tile.tokens // tile.pair)


def map_weight(device: int, codes: int, scales: int, form: Form, tile: Tile) -> tuple[bytes, bytes]:
    encoding, rows = form.encoding, form.rows * max(form.experts, 1)
    if encoding.format == "bf16":
        return _map_bf16(device, codes, rows, form.columns, form, tile, tile.rows), UNUSED
    row_tiles, box_tiles = rows // TILE_ROWS, tile.rows // TILE_ROWS
    words = TILE_ROWS * STEP * encoding.code_bits // 32
    sizes, box = (words, form.steps, row_tiles), (words, tile.steps, box_tiles)
    code_map = _encode(device, codes, 4, sizes, (words, words * form.steps), box)
    if not encoding.scale_bytes:
        return code_map, UNUSED
    line, box = TILE_ROWS * encoding.scale_bytes // 4 * form.records, (tile.scale_words(encoding), box_tiles, 1)
    return code_map, _encode(device, scales, 4, (line, row_tiles, 1), (line, line * row_tiles), box)


def map_out(device: int, address: int, tokens: int, stride: int, form: Form) -> bytes:
    """Element (column, i, end) is that of token `end - STAGED_TOKENS + i`. The kernel never asks for a negative one."""
    columns = 32 if form.gate else 64
    sizes, box = (form.out_features, STAGED_TOKENS, tokens + 1), (columns, STAGED_TOKENS, 1)
    return _encode(device, address - 2 * STAGED_TOKENS * stride, 2, sizes, (stride, stride), box, 2 * columns)


def _map_bf16(device: int, address: int, rows: int, stride: int, form: Form, tile: Tile, box_rows: int) -> bytes:
    if is_stepwise(form, tile):
        return _encode(device, address, 2, (form.in_features, rows, 1), (stride, STEP), (STEP, box_rows, 1), 128)
    return _encode(device, address, 2, (STEP, rows, form.steps), (stride, STEP), (STEP, box_rows, tile.steps), 128)


@lru_cache(maxsize=1 << 14)
def _encode(
    device: int,
    address: int,
    element_bytes: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int = 0,
) -> bytes:
    """Axes run from the innermost, which has no stride. All is counted in elements."""
    with on_device(device):
        result = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, _TYPES[element_bytes]),
            3,
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride * element_bytes) for stride in strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * 3,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, _SWIZZLES[swizzle]),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    tensor_map = checked(result, f"describing a tensor of {sizes[::-1]} to TMA")
    return ctypes.string_at(tensor_map.getPtr(), 128)
