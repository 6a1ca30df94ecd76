"""The two ways in which routed experts and a shared one join the hidden state, each in one launch."""

from dataclasses import dataclass
from functools import cache

from torch import Tensor

from cutlass_plans.runtime import Kernel, TritonFunction
from mirgemm.model.kernels.blocks import power_of_two
from mirgemm.model.kernels.dispatch import with_reference
from mirgemm.model.kernels.routing import Routes, weighted_sum
from mirgemm.model.kernels.rows import normalized

_SIGNATURES = {
    "combine_gated": "*bf16:16 *bf16:16 *bf16:16",
    "combine_normed": "*bf16:16 *fp32:16 *fp32:16 *fp32:16 fp32 fp32",
}


@dataclass(frozen=True)
class ExpertNorms:
    """Gemma's constants for joining its experts. The tensors are float32."""

    weights: tuple[Tensor, ...]  # of three RMSNorms: of the shared expert, of the routed ones' sum, and of both
    eps: float
    scale: float  # of the new hidden state


def _gated_reference(hidden: Tensor, y: Tensor, routes: Routes, shared: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    share = (x.double() * gate).sum(1, keepdim=True).sigmoid()
    return hidden.copy_(hidden.float() + weighted_sum(y, routes) + share * shared)


@with_reference(_gated_reference)
def combine_gated(hidden: Tensor, y: Tensor, routes: Routes, shared: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    """Adds to `hidden` the weighted sum of its rows of `y`, and sigmoid(x . gate) * shared. `gate` is BF16 [1, K]."""
    tokens, width = hidden.shape
    function = _function("combine_gated", routes.places.shape[1], width)
    function.launch((tokens,), hidden, y, routes.places, routes.weights, shared, x, gate)
    return hidden


def _normed_reference(hidden: Tensor, y: Tensor, routes: Routes, shared: Tensor, norms: ExpertNorms) -> Tensor:
    routed = weighted_sum(y, routes)
    shared_weight, routed_weight, sum_weight = norms.weights
    both = normalized(shared, norms.eps) * shared_weight + normalized(routed, norms.eps) * routed_weight
    return hidden.copy_((hidden + normalized(both, norms.eps) * sum_weight) * norms.scale)


@with_reference(_normed_reference)
def combine_normed(hidden: Tensor, y: Tensor, routes: Routes, shared: Tensor, norms: ExpertNorms) -> Tensor:
    """Sets `hidden` to (hidden + norm(norm(shared) + norm(the weighted sum of its rows of `y`))) * scale."""
    tokens, width = hidden.shape
    _function("combine_normed", routes.places.shape[1], width).launch(
        (tokens,), hidden, y, routes.places, routes.weights, shared, *norms.weights, norms.eps, norms.scale
    )
    return hidden


def shared_expert_kernels(gated: bool, top_k: int, width: int, arch: str) -> list[Kernel]:
    return [_function("combine_gated" if gated else "combine_normed", top_k, width).kernel(arch)]


@cache
def _function(name: str, top_k: int, width: int) -> TritonFunction:
    block = power_of_two(width)
    warps = min(max(block // 256, 1), 16)  # 8 features a thread, so that the loads of all experts are in flight at once
    return TritonFunction.of(
        f"mirgemm.model.kernels.triton.shared_expert:{name}",
        f"*bf16:16 *bf16:16 *i32:16 *fp32:16 {_SIGNATURES[name]}",
        warps=warps,
        TOP_K=top_k,
        WIDTH=width,
        BLOCK=block,
    )
