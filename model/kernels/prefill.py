"""Attention over pages on Hopper's `wgmma`, for the usual head sizes and any number of rows of each sequence."""

from ctypes import Array, Structure, c_float, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.gemm import Card, TensorMap, encode_tensor_map
from cutlass_plans.runtime import TARGETS, CudaKernel, Kernel, fields
from cutlass_plans.runtime.launch import Function, load
from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.kernels.attention import attend, attend_kernels, reference_attention
from mirgemm.model.kernels.dispatch import arch_of, with_reference
from mirgemm.model.kernels.heads import COUNTERS, Context, Heads


class Tile(NamedTuple):
    warpgroups: int  # of 64 rows each
    keys: int
    stages: int  # of keys, and as many of values
    query_stages: int
    overlap: bool  # of a warpgroup's softmax with its own GEMM
    carries_in_shared: bool = False  # a deterministic row's sums from one KV split to the next


# By head size and whether the pages are FP8, whose conversion more rows share.
_TILES = {
    (64, False): Tile(3, 128, 4, 2, True),
    (64, True): Tile(3, 128, 3, 2, True),
    (128, False): Tile(2, 128, 3, 1, True),
    (128, True): Tile(3, 128, 2, 1, False),
    (256, False): Tile(2, 64, 2, 1, True),
    (256, True): Tile(2, 64, 2, 1, True),
}
FIXED_SPLITS, _RUN_KEYS = 8, 256  # of `deterministic`: see csrc/prefill/splits.cuh


class _Params(Structure):
    """The twin of `Params` in csrc/prefill/params.cuh."""

    _fields_ = (
        *fields(TensorMap, "q_map page_map"),
        *fields(c_void_p, "out pages partials arrivals ticket table starts lengths sinks kv_scales"),
        ("table_stride", c_int64),
        *fields(c_int, "sequences window"),
        ("scale", c_float),
    )


def attend_rows(
    q: Tensor, heads: Heads, context: Context, deterministic: bool = False, out: Tensor | None = None
) -> Tensor:
    """`attend`, by the quickest kernel that serves these heads."""
    if is_served(heads.description, arch_of(q)):
        return attend_prefill(q, heads, context, out, deterministic)
    return attend(q, heads, context, deterministic, out)


def attend_rows_kernels(
    description: AttentionDescription, arch: str, deterministic: bool, decode: bool
) -> list[Kernel]:
    """`decode` says whether `attend_rows` will be given batches that decode or verify too."""
    if is_served(description, arch):
        return [prefill_kernel(description, arch, deterministic)]
    return attend_kernels(description, arch, deterministic, decode)


def is_served(description: AttentionDescription, arch: str) -> bool:
    return (
        (description.head_dim, description.fp8_cache) in _TILES
        and description.heads <= min(128, 64 * description.kv_heads)
        and arch == "sm_90a"
    )


def _reference(
    q: Tensor, heads: Heads, context: Context, out: Tensor | None = None, deterministic: bool = False
) -> Tensor:
    return reference_attention(q, heads, context, out=out)


@with_reference(_reference, is_triton=False)
def attend_prefill(
    q: Tensor, heads: Heads, context: Context, out: Tensor | None = None, deterministic: bool = False
) -> Tensor:
    """As `attend`. The kernel itself splits the keys of sequences that would leave the GPU idle."""
    description, device, pages = heads.description, q.get_device(), context.pages
    dim, group = description.head_dim, description.heads // description.kv_heads
    rows = 64 * _tile(description).warpgroups
    # Up to half as many works as blocks have KV splits. Each split has a counter, and the last one hands out the work.
    blocks = min(Card.of(device).multiprocessors, (COUNTERS - 1) // (FIXED_SPLITS // 2))
    out = torch.empty_like(q) if out is None else out
    partials = q.new_empty(blocks * (1 + deterministic * FIXED_SPLITS // 2), rows, dim + 8, dtype=torch.float32)
    sizes, box = (dim, description.heads, q.shape[0]), (64, group, rows // group)
    q_map = encode_tensor_map(device, q.data_ptr(), 2, sizes, (dim, q.stride(0)), box, 128)
    page_map = TensorMap() if description.fp8_cache else _map_pages(device, pages)
    tensors = out, pages, partials, heads.arrivals
    batch = context.table, context.starts, context.lengths, heads.sinks, heads.kv_scales
    params = _Params(
        *(q_map, page_map, *(tensor.data_ptr() for tensor in tensors), heads.arrivals.data_ptr() + 4 * (COUNTERS - 1)),
        *(tensor.data_ptr() for tensor in batch),
        *(context.table.stride(0), context.lengths.shape[0], heads.window, heads.scale),
    )
    _loaded(description, device, deterministic).launch((blocks, 1, 1), params)
    return out


def prefill_kernel(description: AttentionDescription, arch: str, deterministic: bool = False) -> CudaKernel:
    tile = _tile(description)
    if deterministic:  # carrying sums through L2 costs more than the stages whose place they take
        carrying = (tile._replace(stages=stages, carries_in_shared=True) for stages in range(tile.stages, 1, -1))
        tile = next((each for each in carrying if _shared_bytes(description, each) <= TARGETS[arch].shared_bytes), tile)
    shared_bytes = _shared_bytes(description, tile)
    constants = {
        "DIM": description.head_dim,
        "GROUP": description.heads // description.kv_heads,
        "KV_HEADS": description.kv_heads,
        "CAUSAL": description.causal,
        "FP8": description.fp8_cache,
        "FIXED": deterministic,
        **fixed_split_constants(description),
        **{name.upper(): value for name, value in tile._asdict().items()},
        "SHARED_BYTES": shared_bytes,
    }
    folder, threads = Path(__file__).with_name("csrc") / "prefill", 128 * (tile.warpgroups + 1)
    return CudaKernel(folder, "attend_prefill", _Params, tuple(constants.items()), threads, 1, shared_bytes, arch)


def fixed_split_constants(description: AttentionDescription) -> dict[str, int]:
    """They decide the order of a deterministic row's sums."""
    return {"KEYS": _tile(description).keys, "RUN_KEYS": _RUN_KEYS, "SPLITS": FIXED_SPLITS}


def _tile(description: AttentionDescription) -> Tile:
    return _TILES[description.head_dim, description.fp8_cache]


def _shared_bytes(description: AttentionDescription, tile: Tile) -> int:
    """Of `Shared` in csrc/prefill/params.cuh."""
    dim, rows = description.head_dim, 64 * tile.warpgroups
    operands = 2 * dim * (rows * tile.query_stages + tile.keys * (2 * tile.stages + description.fp8_cache))
    carried = 4 * rows * (dim + 2) * tile.carries_in_shared
    return operands + carried + 4 * (description.heads + 2 * description.kv_heads) + 1024


def _map_pages(device: int, pages: Tensor) -> "Array[c_uint64]":
    """A box is a page's keys or values, as [8 slots' group][64 features' chunk][slot][feature]."""
    dim = pages.shape[-1]
    sizes, box = (64, 8, dim // 64, pages.numel() // (8 * dim)), (64, 8, dim // 64, PAGE_TOKENS // 8)
    return encode_tensor_map(device, pages.data_ptr(), 2, sizes, (dim, 64, 8 * dim), box, 128)


@cache
def _loaded(description: AttentionDescription, device: int, deterministic: bool) -> Function:
    return load(prefill_kernel(description, Card.of(device).arch, deterministic), device, (_Params,))
