"""Attention over pages, for a whole batch in one launch: its reference, and the Triton kernels that serve any case."""

import math
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.runtime import TARGETS, Kernel, TritonFunction
from cutlass_plans.weights import ceil_div
from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.kernels.blocks import power_of_two
from mirgemm.model.kernels.dispatch import arch_of, with_reference
from mirgemm.model.kernels.heads import Context, Heads, pages_type

_SOURCE = "mirgemm.model.kernels.triton.attention"
_KV_SPLITS = 8
_RUN_KEYS = 128
_SPLIT_BELOW = 256  # (sequence, KV head) pairs: from here on they fill the GPU unsplit
_REFERENCE_ROWS = 256  # bounds the scores that the reference holds at once


class Tile(NamedTuple):
    queries: int
    keys: int
    values: int
    warps: int
    stages: int


def reference_attention(
    q: Tensor, heads: Heads, context: Context, deterministic: bool = False, out: Tensor | None = None
) -> Tensor:
    """In float64, where the order of the sums is lost in the rounding that follows: it is always deterministic."""
    description = heads.description
    q = q.unflatten(1, (description.kv_heads, -1, description.head_dim))
    out = torch.empty_like(q) if out is None else out.view(q.shape)
    sequences = zip(pairwise(context.starts.tolist()), context.lengths.tolist(), context.table, strict=False)
    for (start, end), length, table in sequences:
        out[start:end] = 0
        for first in range(start, end if length else start, _REFERENCE_ROWS):
            rows = slice(first, min(first + _REFERENCE_ROWS, end))
            out[rows] = _attend_from(first + length - end, length, q[rows], heads, context.pages, table)
    return out.flatten(1)


def _attend_from(position: int, length: int, q: Tensor, heads: Heads, pages: Tensor, table: Tensor) -> Tensor:
    """`q` is [consecutive tokens, KV head, head of the group, feature], and its first token is at `position`."""
    causal = heads.description.causal
    keys = torch.arange(max(0, position + 1 - heads.window), position + len(q) if causal else length, device=q.device)
    k, v = heads.from_pages(pages[table[keys // PAGE_TOKENS], :, :, keys % PAGE_TOKENS]).unbind(2)
    behind = (position + torch.arange(len(q), device=q.device)[:, None] - keys)[:, None, None]
    scores = torch.einsum("thgd,khd->thgk", q.double(), k) * heads.scale
    scores.masked_fill_(((behind < 0) & causal) | (behind >= heads.window), -math.inf)
    sinks = heads.sinks.view(*q.shape[1:3], 1).expand(len(q), -1, -1, -1)
    weights = (torch.cat([scores, sinks], -1) * math.log(2)).softmax(-1)[..., :-1]
    return torch.einsum("thgk,khd->thgd", weights, v)


@with_reference(reference_attention)
def attend(q: Tensor, heads: Heads, context: Context, deterministic: bool = False, out: Tensor | None = None) -> Tensor:
    """Each row's attention over its sequence, whose keys and values are all in the pages. A padding row gives zeros.

    With `deterministic`, a row's bits depend on nothing but its own sequence.
    """
    description, rows, sequences = heads.description, q.shape[0], context.lengths.shape[0]
    apart = (context.is_decode or context.verifies) and sequences * description.kv_heads < _SPLIT_BELOW
    function, tile = _attend(description, arch_of(q), deterministic or apart)
    out = torch.empty_like(q) if out is None else out
    partials = (
        q.new_empty(rows, description.heads, _KV_SPLITS, description.head_dim + 4, dtype=torch.float32)
        if apart
        else None
    )
    blocks = rows * (description.heads // description.kv_heads) // tile.queries + sequences
    function.launch(
        (blocks * description.kv_heads, _KV_SPLITS if apart else 1, ceil_div(description.head_dim, tile.values)),
        *(out, partials, q, context.pages, context.table, context.table.stride(0), context.starts, context.lengths),
        *(sequences, heads.kv_scales, heads.sinks, heads.scale, heads.window),
    )
    if apart:
        _merge(description).launch((rows * description.heads,), out, partials, heads.sinks)
    return out


def attend_kernels(description: AttentionDescription, arch: str, deterministic: bool, decode: bool) -> list[Kernel]:
    """`decode` says whether `attend` will be given batches that decode or verify too."""
    functions = [_attend(description, arch, deterministic)[0]]
    if decode:
        functions += [_attend(description, arch, True)[0], _merge(description)]
    return [function.kernel(arch) for function in functions]


def _tile(dim_block: int, arch: str, splits: bool) -> Tile:
    """KV splits need a second accumulator, and so a smaller tile."""
    if TARGETS[arch].shared_bytes < 128 * 1024:
        return Tile(64 if dim_block <= 256 else 32, 32 if dim_block <= 128 else 16, min(dim_block, 128), 4, 3)
    if dim_block <= 128:
        return Tile(64, 32 if splits and dim_block == 128 else 64, dim_block, 4, 3 if splits else 2)
    return Tile(64, 32, 128 if splits and dim_block == 512 else 256, 8, 3)


@cache
def _attend(description: AttentionDescription, arch: str, splits: bool) -> tuple[TritonFunction, Tile]:
    dim_block = max(power_of_two(description.head_dim), 16)
    tile = _tile(dim_block, arch, splits)
    function = TritonFunction.of(
        f"{_SOURCE}:attend",
        f"*bf16:16 *fp32:16 *bf16:16 {pages_type(description)} *i32 i64 *i32 *i32 i32 *fp32 *fp32 fp32 i32",
        warps=tile.warps,
        stages=tile.stages,
        KV_HEADS=description.kv_heads,
        GROUP=description.heads // description.kv_heads,
        DIM=description.head_dim,
        DIM_BLOCK=dim_block,
        VALUES=tile.values,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        SPLITS=_KV_SPLITS if splits else 1,
        RUN=_RUN_KEYS // tile.keys if splits else 1,
        PAGE=PAGE_TOKENS,
        CAUSAL=description.causal,
    )
    return function, tile


@cache
def _merge(description: AttentionDescription) -> TritonFunction:
    return TritonFunction.of(
        f"{_SOURCE}:merge_splits",
        "*bf16:16 *fp32:16 *fp32",
        warps=1,
        HEADS=description.heads,
        DIM=description.head_dim,
        DIM_BLOCK=power_of_two(description.head_dim),
        SPLITS=_KV_SPLITS,
    )
