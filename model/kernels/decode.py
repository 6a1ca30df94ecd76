"""A decode step's norms, RoPE, store and attention as one launch, on Hopper, for the usual head sizes.

`attend_decode` divides the keys as suits the batch. `attend_deterministic` gives a row the bits that it gets from
`rotate_rows` and the deterministic `attend_prefill`.
"""

import math
from collections.abc import Callable
from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from cutlass_plans.gemm import Card
from cutlass_plans.runtime import TARGETS, CudaKernel, fields
from cutlass_plans.runtime.launch import Function, load
from cutlass_plans.weights import round_up
from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.kernels.attention import attend
from mirgemm.model.kernels.dispatch import with_reference
from mirgemm.model.kernels.heads import COUNTERS, Context, Heads
from mirgemm.model.kernels.prefill import FIXED_SPLITS, fixed_split_constants
from mirgemm.model.kernels.rope import rotate_and_store

MOST_ROWS = 65535  # the grid's limit
WARPS = (8, 4)  # of a block of `attend_decode`
_RESIDENT_WARPS = {64: 16, 128: 16, 256: 8}  # on a multiprocessor, by head size: a warp holds a page in its registers
_MAX_SPLIT = 6  # blocks of a cluster
_MAX_PARTS = 16  # clusters that share a long sequence
_BUSY_WARPS = 12  # for each multiprocessor. Fewer are spread unevenly, and more clusters do not all fit at once.
_QUEUED_BYTES = 6 << 10  # of a warp's pages in flight, if a page is smaller
_APART_BELOW = 256  # blocks of `attend_deterministic`: from here on they fill the GPU with all KV splits in one
_PREFETCHED_BYTES = 24 << 20  # that stay in L2 until they are read


class _Params(Structure):
    """The twin of `Params` in csrc/decode_params.cuh."""

    _fields_ = (
        *fields(c_void_p, "out pages partials arrivals q k v table lengths slots positions"),
        *fields(c_void_p, "frequencies sinks q_weight k_weight kv_scales"),
        *fields(c_int64, "q_stride k_stride v_stride table_stride"),
        *fields(c_int, "window split prefetched"),
        *fields(c_float, "scale rope_scale eps query_beta"),
    )


def _reference(q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context, out: Tensor | None = None) -> Tensor:
    own_rows = context._replace(slots=context.slots[: len(q)], positions=context.positions[: len(q)])
    return attend.reference(rotate_and_store.reference(q, k, v, heads, own_rows), heads, context, out=out)


@with_reference(_reference, is_triton=False)
def attend_decode(q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context, out: Tensor | None = None) -> Tensor:
    description, rows, device = heads.description, q.shape[0], q.get_device()
    out = q.new_empty(rows, description.heads * description.head_dim) if out is None else out
    clusters = description.heads // _heads_of_a_block(description)
    warps, split, parts = divide_keys(min(Card.of(device).multiprocessors, COUNTERS) / (rows * clusters))
    partials = q.new_empty(parts, out.numel() // 2, 4, dtype=torch.float32) if parts > 1 else None
    params = _params(out, partials, q, k, v, heads, context)
    params.split = split
    _loaded(decode_kernel, description, device, warps).launch((split * parts, clusters, rows), params, cluster=split)
    return out


@with_reference(_reference, is_triton=False)
def attend_deterministic(
    q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context, out: Tensor | None = None
) -> Tensor:
    description, rows, pages = heads.description, q.shape[0], context.pages
    out = q.new_empty(rows, description.heads * description.head_dim) if out is None else out
    blocks = description.heads // _heads_of_a_block(description)
    splits = FIXED_SPLITS if rows * blocks < _APART_BELOW else 1
    shape = rows * blocks, splits, 8, description.head_dim // 2, 4
    params = _params(out, q.new_empty(shape, dtype=torch.float32) if splits > 1 else None, q, k, v, heads, context)
    params.prefetched = _PREFETCHED_BYTES // (rows * pages.stride(0) * pages.itemsize)
    _loaded(deterministic_kernel, description, q.get_device()).launch((blocks, rows, splits), params)
    return out


@with_reference(rotate_and_store.reference, is_triton=False)
def rotate_rows(q: Tensor, k: Tensor | None, v: Tensor | None, heads: Heads, context: Context) -> Tensor:
    """`rotate_and_store`, with the bits of the decode kernels."""
    assert k is not None and v is not None
    description, rows = heads.description, q.shape[0]
    out = q.new_empty(rows, description.heads * description.head_dim)
    params = _params(out, None, q, k, v, heads, context)
    _loaded(rotate_kernel, description, q.get_device()).launch((rows, 1, 1), params)
    return out


def divide_keys(multiprocessors: float) -> tuple[int, int, int]:
    """The warps of a block, blocks of a cluster and clusters, for heads that have this share of the card."""
    if multiprocessors < 0.5:
        return min(WARPS), 1, 1
    wanted = _BUSY_WARPS * multiprocessors
    warps, split = max(((each, min(max(int(wanted / each), 1), _MAX_SPLIT)) for each in WARPS), key=math.prod)
    return warps, split, min(max(int(wanted / (warps * _MAX_SPLIT)), 1), _MAX_PARTS)


def decode_kernel(description: AttentionDescription, arch: str, warps: int) -> CudaKernel:
    heads, dim = _heads_of_a_block(description), description.head_dim
    page_bytes = 2 * PAGE_TOKENS * dim * (1 if description.fp8_cache else 2)
    queued = max(_QUEUED_BYTES // page_bytes, 1)
    of_a_warp = round_up(max(queued * page_bytes, 8 * heads * (dim // 2 + 1)), 128) + 128 + 8 * heads
    shared_bytes = round_up(warps * of_a_warp + 2 * (heads + 2) * dim + 8 * heads * dim + 16 * _MAX_SPLIT, 128)
    own = {"MAX_SPLIT": _MAX_SPLIT, "MAX_PARTS": _MAX_PARTS, "QUEUED_PAGES": queued}
    return _kernel("attend_decode", description, arch, warps, _RESIDENT_WARPS[dim] // warps, shared_bytes, **own)


def deterministic_kernel(description: AttentionDescription, arch: str) -> CudaKernel:
    heads, dim, own = _heads_of_a_block(description), description.head_dim, fixed_split_constants(description)
    stage_bytes = own["KEYS"] * (dim * (1 if description.fp8_cache else 2) + 16)
    shared_bytes = 3 * stage_bytes + 32 * (own["KEYS"] + 8) + 2 * (heads + 2) * dim
    warps = 8 if description.fp8_cache and dim == 128 else 4  # more warps share the conversion
    blocks = min(TARGETS[arch].shared_bytes // shared_bytes, 16 // warps)
    return _kernel("attend_deterministic", description, arch, warps, blocks, shared_bytes, **own)


def rotate_kernel(description: AttentionDescription, arch: str) -> CudaKernel:
    return _kernel("rotate_rows", description, arch, warps=8, blocks=1, shared_bytes=0)


def _kernel(
    function: str, description: AttentionDescription, arch: str, warps: int, blocks: int, shared_bytes: int, **own: int
) -> CudaKernel:
    constants = {
        "HEADS": _heads_of_a_block(description),
        "GROUP": description.heads // description.kv_heads,
        "KV_HEADS": description.kv_heads,
        "DIM": description.head_dim,
        "FP8": description.fp8_cache,
        "TURNING": len(description.rope.frequencies),
        "QK_NORM": description.qk_norm,
        "VALUE_NORM": description.value_norm,
        "QUERY_STEP": description.query_step,
        "QUERY_PERIOD": description.query_scaling.period if description.query_scaling else 0,
        "WARPS": warps,
        "SHARED_BYTES": shared_bytes,
        **own,
    }
    folder = Path(__file__).with_name("csrc")
    return CudaKernel(folder, function, _Params, tuple(constants.items()), 32 * warps, blocks, shared_bytes, arch)


def _heads_of_a_block(description: AttentionDescription) -> int:
    group = description.heads // description.kv_heads
    return max(heads for heads in range(1, 9) if group % heads == 0)


def _params(
    out: Tensor, partials: Tensor | None, q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context
) -> _Params:
    rope_scale, scaling = heads.description.rope.scale, heads.description.query_scaling
    tensors = (out, context.pages, partials, heads.arrivals, q, k, v)
    batch = (context.table, context.lengths, context.slots, context.positions)
    constants = (heads.frequencies, heads.sinks, heads.q_weight, heads.k_weight, heads.kv_scales)
    return _Params(
        *(0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *batch, *constants)),
        *(q.stride(0), k.stride(0), v.stride(0), context.table.stride(0)),
        *(heads.window, 1, 0, heads.scale, rope_scale, heads.eps, scaling.beta if scaling else 0.0),
    )


@cache
def _loaded(kernel: Callable[..., CudaKernel], description: AttentionDescription, device: int, *more: int) -> Function:
    return load(kernel(description, Card.of(device).arch, *more), device, (_Params,))
