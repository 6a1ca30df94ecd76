"""Between the projections and attention, in one launch: the Q, K and V norms, RoPE, and the store to pages."""

from functools import cache

import torch
from torch import Tensor

from cutlass_plans.runtime import Kernel, TritonFunction
from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.kernels.blocks import multiple, power_of_two
from mirgemm.model.kernels.dispatch import with_reference
from mirgemm.model.kernels.heads import Context, Heads
from mirgemm.model.kernels.rows import normalized


def _definition(q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context) -> Tensor:
    description = heads.description
    q, k, v = (x.unflatten(1, (-1, description.head_dim)).double() for x in (q, k, v))
    if heads.q_weight is not None and heads.k_weight is not None:
        q, k = normalized(q, heads.eps) * heads.q_weight, normalized(k, heads.eps) * heads.k_weight
    if description.value_norm:
        v = normalized(v, heads.eps)
    angles = (context.positions[:, None, None] * heads.frequencies).double()  # a float32 product, as in transformers
    cos, sin = angles.cos() * description.rope.scale, angles.sin() * description.rope.scale

    def rotated(x: Tensor) -> Tensor:
        first, second, still = x.tensor_split((len(heads.frequencies), 2 * len(heads.frequencies)), -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, still], -1)

    real = context.slots >= 0
    slots = context.slots[real]
    context.pages[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = torch.stack([rotated(k), v], 2)[real].bfloat16()
    return rotated(q).flatten(1).bfloat16()


@with_reference(_definition)
def rotate_and_store(q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context) -> Tensor:
    """Stores the keys and values of the batch's rows, and returns their queries. Each input is [rows, features]."""
    out = q.new_empty(q.shape)
    _function(heads.description).launch(
        (q.shape[0],),
        *(out, context.pages, q, k, v, q.stride(0), k.stride(0), v.stride(0), context.positions, context.slots),
        *(heads.frequencies, heads.description.rope.scale, heads.q_weight, heads.k_weight, heads.eps),
    )
    return out


def rope_kernels(description: AttentionDescription, arch: str) -> list[Kernel]:
    return [_function(description).kernel(arch)]


@cache
def _function(description: AttentionDescription) -> TritonFunction:
    aligned = multiple(description.head_dim)
    source, stride = f"*bf16:{2 * aligned} ", f"i64:{aligned} "
    block = power_of_two(description.heads) * power_of_two(description.head_dim)
    return TritonFunction.of(
        "mirgemm.model.kernels.triton.rope:rotate_and_store",
        f"*bf16:16 *bf16:16 {3 * source} {3 * stride} *i32 *i32 *fp32:16 fp32 *fp32:16 *fp32:16 fp32",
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
        PAGE=PAGE_TOKENS,
    )
