"""Between the projections and attention, in one launch: the Q, K and V norms, RoPE, and the store to pages."""

from functools import cache

import torch
from torch import Tensor

from cutlass_plans.gemm import stride_multiple
from cutlass_plans.runtime import Kernel, TritonFunction
from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.kernels.blocks import power_of_two
from mirgemm.model.kernels.dispatch import with_reference
from mirgemm.model.kernels.heads import Context, Heads, pages_type
from mirgemm.model.kernels.rows import normalized


def _reference(q: Tensor, k: Tensor | None, v: Tensor | None, heads: Heads, context: Context) -> Tensor:
    description = heads.description
    angles = (context.positions[:, None, None] * heads.frequencies).double()  # a float32 product, as in transformers
    cos, sin = angles.cos() * description.rope.scale, angles.sin() * description.rope.scale

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x.double() if weight is None else normalized(x, heads.eps) * weight
        first, second, still = x.tensor_split((len(heads.frequencies), 2 * len(heads.frequencies)), -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, still], -1)

    if k is not None and v is not None:
        k, v = (x.unflatten(1, (-1, description.head_dim)) for x in (k, v))
        v = normalized(v, heads.eps) if description.value_norm else v.double()
        real = context.slots >= 0
        slots, stored = context.slots[real], torch.stack([rotated(k, heads.k_weight), v], 2)[real]
        context.pages[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = heads.to_pages(stored)
    q = rotated(q.unflatten(1, (description.heads, -1))[..., : description.head_dim], heads.q_weight).flatten(1)
    if scaling := description.query_scaling:
        q *= 1 + scaling.beta * (context.positions[:, None] // scaling.period).double().log1p()
    return q.bfloat16()


@with_reference(_reference)
def rotate_and_store(q: Tensor, k: Tensor | None, v: Tensor | None, heads: Heads, context: Context) -> Tensor:
    """Stores the keys and values of the batch's rows, and returns their queries, without any gates.

    Each input is [rows, features]. A layer that reads another's keys and values has None for them.
    """
    description = heads.description
    out, scaling = q.new_empty(q.shape[0], description.heads * description.head_dim), description.query_scaling
    _function(description).launch(
        (q.shape[0],),
        *(out, context.pages, heads.kv_scales, q, k, v, *(0 if x is None else x.stride(0) for x in (q, k, v))),
        *(context.positions, context.slots, heads.frequencies, description.rope.scale),
        *(heads.q_weight, heads.k_weight, heads.eps, scaling.beta if scaling else 0.0),
    )
    return out


def rope_kernels(description: AttentionDescription, arch: str) -> list[Kernel]:
    return [_function(description).kernel(arch)]


@cache
def _function(description: AttentionDescription) -> TritonFunction:
    aligned = stride_multiple(description.head_dim)
    source, stride = f"*bf16:{2 * aligned} ", f"i64:{aligned} "
    block = power_of_two(description.heads) * power_of_two(description.head_dim)
    return TritonFunction.of(
        "mirgemm.model.kernels.triton.rope:rotate_and_store",
        f"*bf16:16 {pages_type(description)} *fp32 {3 * source} {3 * stride} *i32 *i32 *fp32:16 fp32 *fp32:16 *fp32:16 "
        "fp32 fp32",
        warps=min(max(block // 1024, 1), 16),
        HEADS=description.heads,
        HEADS_BLOCK=power_of_two(description.heads),
        KV_HEADS=description.kv_heads,
        KV_HEADS_BLOCK=power_of_two(description.kv_heads),
        DIM=description.head_dim,
        PAIRS_BLOCK=power_of_two(description.head_dim // 2),
        TURNING=len(description.rope.frequencies),
        QK_NORM=description.qk_norm,
        VALUE_NORM=description.value_norm,
        QUERY_STEP=description.query_step,
        QUERY_PERIOD=description.query_scaling.period if description.query_scaling else 0,
        STORES=description.kv_source is None,
        PAGE=PAGE_TOKENS,
    )
