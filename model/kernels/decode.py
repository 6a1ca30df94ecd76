"""A decode step's norms, RoPE, store and attention as one launch, for the usual head sizes."""

import math
from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from cutlass_plans.gemm import Card
from cutlass_plans.runtime import CudaKernel, Kernel, fields
from cutlass_plans.runtime.launch import Function, load
from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.kernels.attention import attend
from mirgemm.model.kernels.dispatch import arch_of, with_reference
from mirgemm.model.kernels.heads import COUNTERS, Context, Heads
from mirgemm.model.kernels.prefill import attend_rows, attend_rows_kernels
from mirgemm.model.kernels.rope import rope_kernels, rotate_and_store

_MAX_ROWS = 65535  # the grid's limit
_RESIDENT_WARPS = {64: 16, 128: 16, 256: 8}  # on a multiprocessor, by head size: a warp holds a page in its registers
_WARPS = (8, 4)  # of a block
_MAX_SPLIT = 6  # blocks of a cluster
_MAX_PARTS = 16  # clusters that share a long sequence
_BUSY_WARPS = 12  # for each multiprocessor. Fewer are spread unevenly, and more clusters do not all fit at once.


class _Params(Structure):
    """The twin of `Params` in csrc/decode_params.cuh."""

    _fields_ = (
        *fields(c_void_p, "out pages partials arrivals q k v table lengths slots frequencies sinks q_weight k_weight"),
        *fields(c_int64, "q_stride k_stride v_stride table_stride"),
        *fields(c_int, "window split"),
        *fields(c_float, "scale rope_scale eps query_beta"),
    )


def store_and_attend(
    q: Tensor, k: Tensor | None, v: Tensor | None, heads: Heads, context: Context, deterministic: bool
) -> Tensor:
    """All between the projections but a gate, in as few launches as the batch allows. See `rotate_and_store`."""
    description, count = heads.description, context.decodes
    fused = 0 < count <= _MAX_ROWS and _is_fused(description, arch_of(q), deterministic)
    if not count or (context.is_decode and not fused):
        return attend_rows(rotate_and_store(q, k, v, heads, context), heads, context, deterministic)

    # The decode kernels may write rows and slots that belong to the prefill, which therefore comes second.
    out = q.new_empty(len(q), description.heads * description.head_dim)
    if fused:
        assert k is not None and v is not None
        if context.is_decode:
            return attend_decode(q, k, v, heads, context, out)
        attend_decode(q[:count], k[:count], v[:count], heads, context.decode_part(), out[:count])
    q = rotate_and_store(q, k, v, heads, context)
    if not fused:
        attend_rows(q[:count], heads, context.decode_part(), deterministic, out[:count])
    return attend_rows(q, heads, context.prefill_part(), deterministic, out)


def attention_kernels(description: AttentionDescription, arch: str, deterministic: bool) -> list[Kernel]:
    fused = _is_fused(description, arch, deterministic)
    kernels = rope_kernels(description, arch) + attend_rows_kernels(description, arch, deterministic, decode=not fused)
    return kernels + [decode_kernel(description, arch, warps) for warps in _WARPS if fused]


def _is_fused(description: AttentionDescription, arch: str, deterministic: bool) -> bool:
    """Its order of summation is not that of prefill, and it is tuned for Hopper alone."""
    return (
        description.head_dim in _RESIDENT_WARPS
        and description.kv_source is None
        and arch == "sm_90a"
        and not deterministic
        and not description.fp8_cache
    )


def _reference(q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context, out: Tensor | None = None) -> Tensor:
    own_rows = context._replace(slots=context.slots[: len(q)], positions=context.positions[: len(q)])
    return attend.reference(rotate_and_store.reference(q, k, v, heads, own_rows), heads, context, out=out)


@with_reference(_reference, is_triton=False)
def attend_decode(q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context, out: Tensor | None = None) -> Tensor:
    description, rows, scaling = heads.description, q.shape[0], heads.description.query_scaling
    out = q.new_empty(rows, description.heads * description.head_dim) if out is None else out
    clusters, card = description.heads // _heads_of_a_block(description), Card.of(q.get_device())
    warps, split, parts = divide_keys(min(card.multiprocessors, COUNTERS) / (rows * clusters))
    partials = q.new_empty(parts, out.numel() // 2, 4, dtype=torch.float32) if parts > 1 else None
    function = _loaded(description, q.get_device(), warps)
    tensors = (out, context.pages, partials, heads.arrivals, q, k, v, context.table, context.lengths, context.slots)
    constants = (heads.frequencies, heads.sinks, heads.q_weight, heads.k_weight)
    params = _Params(
        *(0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *constants)),
        *(q.stride(0), k.stride(0), v.stride(0), context.table.stride(0)),
        *(heads.window, split, heads.scale, description.rope.scale, heads.eps, scaling.beta if scaling else 0.0),
    )
    function.launch((split * parts, clusters, rows), params, cluster=split)
    return out


def divide_keys(multiprocessors: float) -> tuple[int, int, int]:
    """The warps of a block, blocks of a cluster and clusters, for heads that have this share of the card."""
    if multiprocessors < 0.5:
        return min(_WARPS), 1, 1
    wanted = _BUSY_WARPS * multiprocessors
    warps, split = max(((each, min(max(int(wanted / each), 1), _MAX_SPLIT)) for each in _WARPS), key=math.prod)
    return warps, split, min(max(int(wanted / (warps * _MAX_SPLIT)), 1), _MAX_PARTS)


def decode_kernel(description: AttentionDescription, arch: str, warps: int) -> CudaKernel:
    heads, dim = _heads_of_a_block(description), description.head_dim
    shared_bytes = 2 * (heads + 2) * dim + 8 * heads * dim + 16 * _MAX_SPLIT + 8 * warps * heads * (dim // 2 + 2)
    constants = {
        "HEADS": heads,
        "GROUP": description.heads // description.kv_heads,
        "KV_HEADS": description.kv_heads,
        "DIM": dim,
        "TURNING": len(description.rope.frequencies),
        "QK_NORM": description.qk_norm,
        "VALUE_NORM": description.value_norm,
        "QUERY_STEP": description.query_step,
        "QUERY_PERIOD": description.query_scaling.period if description.query_scaling else 0,
        "WARPS": warps,
        "MAX_SPLIT": _MAX_SPLIT,
        "MAX_PARTS": _MAX_PARTS,
        "SHARED_BYTES": shared_bytes,
    }
    folder, blocks = Path(__file__).with_name("csrc"), _RESIDENT_WARPS[dim] // warps
    return CudaKernel(
        folder, "attend_decode", _Params, tuple(constants.items()), 32 * warps, blocks, shared_bytes, arch
    )


def _heads_of_a_block(description: AttentionDescription) -> int:
    group = description.heads // description.kv_heads
    return max(heads for heads in range(1, 9) if group % heads == 0)


@cache
def _loaded(description: AttentionDescription, device: int, warps: int) -> Function:
    return load(decode_kernel(description, Card.of(device).arch, warps), device, (_Params,))
