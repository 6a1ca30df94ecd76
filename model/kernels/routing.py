"""Expert routing on the GPU: top-k and softmax, rows sorted by expert, and the weighted sum of the results."""

from functools import cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.runtime import Kernel, TritonFunction
from cutlass_plans.weights import ceil_div
from mirgemm.model.architectures.description import Routing
from mirgemm.model.kernels.blocks import power_of_two, row_block
from mirgemm.model.kernels.dispatch import with_reference

_SOURCE = "mirgemm.model.kernels.triton.routing"
_SCORES_PER_WARP = 1024  # as many as a warp ranks without spilling registers
_COMBINE_BLOCK = 1024


class Routes(NamedTuple):
    """Each token's row, once for each of its experts, sorted by expert and then by token."""

    rows: Tensor  # [tokens * top_k, features]
    offsets: Tensor  # int32 [experts + 1]: expert e has the rows from offsets[e] to offsets[e + 1]
    experts: Tensor  # int32 [tokens * top_k]: each row's expert
    places: Tensor  # int32 [tokens, top_k]: the token's rows, from its best expert down
    weights: Tensor  # float32 [tokens, top_k]
    settled: bool = False  # a GEMM has used the offsets: see `matmul`


def _route_reference(x: Tensor, logits: Tensor, routing: Routing) -> Routes:
    best = logits.nan_to_num(-3e38).argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    scores = logits.double()
    weights = scores.gather(1, best).softmax(1) if routing.renormalize else scores.softmax(1).gather(1, best)
    experts, order = best.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(routing.experts + 1, device=x.device))
    return Routes(
        x[order // routing.top_k], offsets.int(), experts.int(), order.argsort().view_as(best).int(), weights.float()
    )


@with_reference(_route_reference)
def route(x: Tensor, logits: Tensor, routing: Routing) -> Routes:
    """Sends each row of `x` to the experts with its largest float32 `logits`. A tie goes to the lower index."""
    (tokens, width), block = x.shape, power_of_two(routing.experts)

    def integers(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.int32)

    choices = earlier = None
    most = next((most for most in _uncounted(routing) if tokens <= most), None)
    if most is None:
        chunks = ceil_div(tokens, _chunk(routing))
        choices = x.new_empty(tokens, block, dtype=torch.int16)
        counts, earlier = integers(chunks, block), integers(chunks + 1, block)
        _count(routing).launch((chunks,), choices, counts, logits, tokens)
        _scan(block).launch((block,), earlier, counts, chunks)
    rows = tokens * routing.top_k
    routes = Routes(
        x.new_empty(rows, width),
        integers(routing.experts + 1),
        integers(rows),
        integers(tokens, routing.top_k),
        logits.new_empty(tokens, routing.top_k),
    )
    if not tokens:
        routes.offsets.zero_()
    _dispatch(routing, width, most).launch(
        (tokens, ceil_div(width, _copied(width, most))), *routes[:-1], x, logits, choices, earlier
    )
    return routes


def weighted_sum(y: Tensor, routes: Routes) -> Tensor:
    """Float32 [tokens, features], from each token's best expert down."""
    ranks = zip(routes.places.T, routes.weights.T, strict=True)
    return reduce(torch.add, (y[places] * weights[:, None] for places, weights in ranks))


def _combine_reference(hidden: Tensor, y: Tensor, routes: Routes) -> Tensor:
    return hidden.copy_(hidden.float() + weighted_sum(y, routes))


@with_reference(_combine_reference)
def combine(hidden: Tensor, y: Tensor, routes: Routes) -> Tensor:
    """Adds to each row of `hidden` the weighted sum of its rows of `y`, from its best expert down."""
    tokens, width = hidden.shape
    grid = (tokens, ceil_div(width, _COMBINE_BLOCK))
    _combine(routes.places.shape[1], width).launch(grid, hidden, y, routes.places, routes.weights)
    return hidden


def routing_kernels(routing: Routing, width: int, arch: str) -> list[Kernel]:
    functions = [_count(routing), _scan(power_of_two(routing.experts))]
    functions += [_dispatch(routing, width, most) for most in (*_uncounted(routing), None)]
    return [function.kernel(arch) for function in functions]


def combine_kernels(top_k: int, width: int, arch: str) -> list[Kernel]:
    return [_combine(top_k, width).kernel(arch)]


def _chunk(routing: Routing) -> int:
    """The tokens that four warps rank at once."""
    return min(32, 4 * _SCORES_PER_WARP // power_of_two(routing.experts))


@cache
def _uncounted(routing: Routing) -> dict[int, int]:
    """Up to so many tokens, routing is one launch of so many warps.

    Several warps would share one token's scores if there are over 128, and meet at a barrier for every rank.
    """
    return ({1: 1} if routing.experts > 128 else {}) | {min(8, _chunk(routing)): 4, 2 * _chunk(routing): 8}


def _copied(width: int, most: int | None) -> int:
    """The features of a row that one program of `dispatch` copies."""
    return min(row_block(width), 512) if most == 1 else row_block(width)


def _sizes(routing: Routing) -> dict[str, int]:
    return {"EXPERTS": routing.experts, "BLOCK": power_of_two(routing.experts), "TOP_K": routing.top_k}


@cache
def _count(routing: Routing) -> TritonFunction:
    return TritonFunction.of(
        f"{_SOURCE}:count", "*i16:16 *i32:16 *fp32:16 i32", TOKENS=_chunk(routing), **_sizes(routing)
    )


@cache
def _scan(block: int) -> TritonFunction:
    return TritonFunction.of(f"{_SOURCE}:scan", "*i32 *i32 i32", BLOCK=block, CHUNKS=512)


@cache
def _dispatch(routing: Routing, width: int, most: int | None) -> TritonFunction:
    return TritonFunction.of(
        f"{_SOURCE}:dispatch",
        "*bf16:16 *i32 *i32 *i32 *fp32 *bf16:16 *fp32:16 *i16 *i32",
        warps=_uncounted(routing)[most] if most else 4,
        TOKENS=most or _chunk(routing),
        COUNTED=most is None,
        **_sizes(routing),
        RENORMALIZE=routing.renormalize,
        WIDTH=width,
        WIDTH_BLOCK=_copied(width, most),
    )


@cache
def _combine(top_k: int, width: int) -> TritonFunction:
    signature = "*bf16:16 *bf16:16 *i32:16 *fp32:16"
    return TritonFunction.of(f"{_SOURCE}:combine", signature, TOP_K=top_k, WIDTH=width, BLOCK=_COMBINE_BLOCK)
