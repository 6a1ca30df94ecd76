"""Expert routing on the GPU: top-k and softmax, rows sorted by expert, and the weighted sum of the results."""

from functools import cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.gemm import Input, empty_fp8, quantize_fp8
from cutlass_plans.runtime import Kernel, TritonFunction
from cutlass_plans.weights import ceil_div, round_up
from mirgemm.model.architectures.description import Routing
from mirgemm.model.kernels.blocks import power_of_two, row_block
from mirgemm.model.kernels.dispatch import with_reference

_SOURCE = "mirgemm.model.kernels.triton.routing"
_CHUNK = 64  # tokens whose pairs are compared with each other: see the source
_LONE_BLOCK = 256  # features that one warp copies
_COMBINE_BLOCK = 1024


class Routes(NamedTuple):
    """Each token's row, once for each of its experts, sorted by expert and then by token."""

    rows: Input  # [tokens * top_k, features]
    offsets: Tensor  # int32 [experts + 1]: expert e has the rows from offsets[e] to offsets[e + 1]
    experts: Tensor  # int32 [tokens * top_k]: each row's expert
    places: Tensor  # int32 [tokens, top_k]: the token's rows, from its best expert down
    weights: Tensor  # float32 [tokens, top_k]
    settled: bool = False  # a GEMM has used the offsets: see `matmul`


class _Functions(NamedTuple):
    route_one: TritonFunction
    choose: TritonFunction
    count_pairs: TritonFunction
    scan: TritonFunction
    dispatch: TritonFunction


def _route_reference(
    x: Tensor, logits: Tensor, routing: Routing, scales: Tensor | None = None, fp8: bool = False
) -> Routes:
    best = logits.nan_to_num(-3e38).argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    scores = logits.double()
    weights = scores.gather(1, best).softmax(1) if routing.renormalize else scores.softmax(1).gather(1, best)
    weights = weights if scales is None else weights * scales[best]
    experts, order = best.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(routing.experts + 1, device=x.device))
    rows, places = x[order // routing.top_k], order.argsort().view_as(best).int()
    return Routes(quantize_fp8(rows) if fp8 else rows, offsets.int(), experts.int(), places, weights.float())


@with_reference(_route_reference)
def route(x: Tensor, logits: Tensor, routing: Routing, scales: Tensor | None = None, fp8: bool = False) -> Routes:
    """Sends each row of `x` to the experts with its largest float32 `logits`. A tie goes to the lower index.

    If the routing is scaled, each expert's weight is multiplied by its entry in the float32 `scales`. With `fp8`
    the rows are quantized on their way.
    """
    (tokens, width), top_k = x.shape, routing.top_k
    functions, pairs = _functions(routing, width, fp8), tokens * top_k

    def integers(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.int32)

    rows, offsets = empty_fp8(x, pairs) if fp8 else x.new_empty(pairs, width), integers(routing.experts + 1)
    out = (rows, None) if isinstance(rows, Tensor) else (rows.codes, rows.scales)
    routes = Routes(rows, offsets, integers(pairs), integers(tokens, top_k), logits.new_empty(tokens, top_k))
    if not tokens:
        offsets.zero_()
    elif tokens == 1:
        functions.route_one.launch((1 + ceil_div(width, _LONE_BLOCK),), *out, *routes[1:-1], x, logits, scales)
    else:
        choices, earlier, chunks = integers(tokens, top_k), None, ceil_div(tokens, _CHUNK)
        functions.choose.launch((tokens,), choices, routes.weights, logits, scales)
        counters = ceil_div(len(offsets), _ranks(routing))  # programs that count for one chunk
        if chunks > 1:
            counts, earlier = integers(len(offsets), chunks), integers(len(offsets), chunks + 1)
            functions.count_pairs.launch((chunks, counters), counts, choices, tokens)
            functions.scan.launch((len(offsets),), earlier, offsets, counts, chunks)
        grid = tokens + counters * (chunks == 1), ceil_div(width, _copied(width))
        functions.dispatch.launch(grid, *out, offsets, routes.experts, routes.places, x, choices, earlier, tokens)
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


def routing_kernels(routing: Routing, width: int, arch: str, fp8: bool = False) -> list[Kernel]:
    return [function.kernel(arch) for function in _functions(routing, width, fp8)]


def combine_kernels(top_k: int, width: int, arch: str) -> list[Kernel]:
    return [_combine(top_k, width).kernel(arch)]


def _ranks(routing: Routing) -> int:
    return max(power_of_two(routing.top_k), 4)


def _copied(width: int) -> int:
    """The features of a row that one program of `dispatch` copies."""
    return min(row_block(width), 4096)


@cache
def _functions(routing: Routing, width: int, fp8: bool) -> _Functions:
    def function(name: str, signature: str, **options: int) -> TritonFunction:
        return TritonFunction.of(
            f"{_SOURCE}:{name}", signature, EXPERTS=routing.experts, TOP_K=routing.top_k, **options
        )

    ranking = {"BLOCK": power_of_two(routing.experts), "RENORMALIZE": routing.renormalize, "SCALED": routing.scaled}
    counting = {"CHUNK": _CHUNK, "RANKS": _ranks(routing)}
    copying = {"WIDTH": width, "OUT_WIDTH": round_up(width, 128) if fp8 else width, "FP8": fp8}
    sorted_rows = f"*{'u8' if fp8 else 'bf16'}:16 *fp32 *i32 *i32 *i32"
    return _Functions(
        function(
            "route_one",
            f"{sorted_rows} *fp32 *bf16:16 *fp32 *fp32",
            warps=1,
            **ranking,
            **copying,
            WIDTH_BLOCK=_LONE_BLOCK,
        ),
        function("choose", "*i32 *fp32 *fp32 *fp32", warps=1, **ranking),
        function("count_pairs", "*i32 *i32 i32", **counting),
        TritonFunction.of(f"{_SOURCE}:scan", "*i32 *i32 *i32 i32", warps=1, CHUNKS=256),
        function(
            "dispatch", f"{sorted_rows} *bf16:16 *i32 *i32 i32", **counting, **copying, WIDTH_BLOCK=_copied(width)
        ),
    )


@cache
def _combine(top_k: int, width: int) -> TritonFunction:
    signature = "*bf16:16 *bf16:16 *i32:16 *fp32:16"
    return TritonFunction.of(f"{_SOURCE}:combine", signature, TOP_K=top_k, WIDTH=width, BLOCK=_COMBINE_BLOCK)
