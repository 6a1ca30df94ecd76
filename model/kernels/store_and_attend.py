"""All that attention does between the projections, by the quickest kernels that serve the heads and the batch."""

from torch import Tensor

from cutlass_plans.runtime import Kernel
from mirgemm.model.architectures.description import AttentionDescription
from mirgemm.model.kernels import decode, prefill
from mirgemm.model.kernels.dispatch import arch_of
from mirgemm.model.kernels.heads import Context, Heads
from mirgemm.model.kernels.prefill import attend_rows, attend_rows_kernels
from mirgemm.model.kernels.rope import rope_kernels, rotate_and_store


def store_and_attend(
    q: Tensor, k: Tensor | None, v: Tensor | None, heads: Heads, context: Context, deterministic: bool
) -> Tensor:
    """A gate is left to the caller. See `rotate_and_store` for the arguments."""
    description, count = heads.description, context.decodes
    can_fuse = _can_fuse(description, arch_of(q))
    fused = can_fuse and 0 < count <= decode.MOST_ROWS
    rotate = decode.rotate_rows if can_fuse and deterministic else rotate_and_store
    if not count or (context.is_decode and not fused):
        return attend_rows(rotate(q, k, v, heads, context), heads, context, deterministic)

    # The decode kernels may write rows and slots that belong to the prefill, which therefore comes second.
    out = q.new_empty(len(q), description.heads * description.head_dim)
    if fused:
        assert k is not None and v is not None
        attend_decode = decode.attend_deterministic if deterministic else decode.attend_decode
        if context.is_decode:
            return attend_decode(q, k, v, heads, context, out)
        attend_decode(q[:count], k[:count], v[:count], heads, context.decode_part(), out[:count])
    q = rotate(q, k, v, heads, context)
    if not fused:
        attend_rows(q[:count], heads, context.decode_part(), deterministic, out[:count])
    return attend_rows(q, heads, context.prefill_part(), deterministic, out)


def attention_kernels(description: AttentionDescription, arch: str, deterministic: bool) -> list[Kernel]:
    can_fuse = _can_fuse(description, arch)
    kernels = attend_rows_kernels(description, arch, deterministic, decode=not can_fuse)
    if can_fuse and deterministic:
        return [*kernels, decode.rotate_kernel(description, arch), decode.deterministic_kernel(description, arch)]
    kernels += rope_kernels(description, arch)
    return kernels + [decode.decode_kernel(description, arch, warps) for warps in decode.WARPS if can_fuse]


def _can_fuse(description: AttentionDescription, arch: str) -> bool:
    """The decode kernels serve the heads that Hopper's prefill kernel does, if these have keys of their own."""
    return prefill.is_served(description, arch) and description.kv_source is None
