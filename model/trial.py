"""A few small batches that launch every kernel of a decoder, for the trial of its binaries."""

from dataclasses import replace
from itertools import accumulate, product

import torch
from torch import Tensor

from cutlass_plans.weights import ceil_div, round_up

from .batch import PAGE_TOKENS, Batch
from .cache import Pages
from .decoder import Decoder
from .kernels.comparison import sample
from .kernels.inputs import prepare_fp8
from .kernels.nvfp4 import exercise_nvfp4
from .kernels.routing import route
from .layers.feed_forward import FeedForward, Routed

_LONG, _SHORT = 150, 12  # prompts: over several blocks of keys and chunks of any kernel, and within one
_FAR = 1020  # a prefix after which a few rows get KV splits
_VOCABULARY = 32  # the embeddings are cut to so many tokens, since the reference copies them


def exercise(decoder: Decoder, multiprocessors: int) -> None:
    """Prefill and decode, at the token counts at which attention and routing change their kernels."""
    decoder = with_few_embeddings(decoder)
    if "nvfp4" in decoder.formats:
        exercise_nvfp4(decoder.device)
    for layer in decoder.layers:
        if not isinstance(layer.feed_forward, FeedForward):
            _exercise_fp8_experts(layer.feed_forward.routed)
    kv_heads = [group.kind.kv_heads for group in decoder.page_groups if isinstance(group.kind, Pages)]
    crowd = 2 * multiprocessors // min(kv_heads, default=multiprocessors) + 1  # so many need no KV splits
    batches = [(0, _LONG)], [(_LONG, _LONG + 1)], [(0, _SHORT)], [(_SHORT, _SHORT + 1), (0, 1)]
    pages = empty_pages(decoder, ceil_div(_LONG + 1, PAGE_TOKENS))
    for spans in *batches, [(0, 1)] * crowd, [(_FAR, _FAR + _SHORT)]:
        if spans not in batches:
            pages = empty_pages(decoder, len(spans) + spans[0][1] // PAGE_TOKENS)
        # All layers of a group share one layer's pages. That changes the results, but not the kernels that give them.
        cache = [[own] * group.layers for own, group in zip(pages, decoder.page_groups, strict=True)]
        hidden = decoder.forward(batch_for(decoder, spans), cache)
        if len(spans) == 2:
            decoder.logits(hidden)
            decoder.logits(hidden, torch.tensor([1], dtype=torch.int32, device=decoder.device))


def _exercise_fp8_experts(routed: Routed) -> None:
    """With many experts, a batch that makes them take FP8 would be too large for the reference."""
    gemms = [gemm for gemm in (*routed.gate_up.gemms, *routed.down.gemms) if gemm.weight.form.encoding.for_fp8]
    if not gemms:
        return
    device = gemms[0].weight.device
    for tokens, fp8 in product((1, _SHORT), (False, True)):
        x = sample(tokens, routed.gate_up.in_features, device)
        routes = route(x, sample(tokens, routed.routing.experts, device).float(), routed.routing, routed.scales, fp8)
    for gemm in gemms:
        x = sample(len(routes.experts), gemm.weight.form.in_features, device)
        prepare_fp8(x, None, gemm.input, routes.experts)


def with_few_embeddings(decoder: Decoder) -> Decoder:
    per_layer = decoder.per_layer_table
    return replace(
        decoder,
        embedding=decoder.embedding[:_VOCABULARY],
        per_layer_table=per_layer and replace(per_layer, table=per_layer.table[:_VOCABULARY]),
    )


def empty_pages(decoder: Decoder, count: int) -> list[Tensor]:
    kinds = [group.kind for group in decoder.page_groups]
    sizes = [(count, round_up(kind.nbytes, 16)) for kind in kinds]
    return [
        kind.view(torch.zeros(size, dtype=torch.uint8, device=decoder.device))
        for kind, size in zip(kinds, sizes, strict=True)
    ]


def batch_for(decoder: Decoder, spans: list[tuple[int, int]]) -> Batch:
    """Sequence s has the positions from `spans[s][0]` to `spans[s][1]`, and the pages from s on."""

    def tensor(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=decoder.device)

    rows = [(sequence, position) for sequence, span in enumerate(spans) for position in range(*span)]
    width = round_up(ceil_div(max(end for _, end in spans), PAGE_TOKENS), 4)
    paged = tensor([range(sequence, sequence + width) for sequence in range(len(spans))])
    states = tensor([[sequence] * 4 for sequence in range(len(spans))])
    return Batch(
        tokens=tensor([(7 * row + 3) % len(decoder.embedding) for row in range(len(rows))]),
        positions=tensor([position for _, position in rows]),
        starts=tensor(list(accumulate((end - start for start, end in spans), initial=0))),
        lengths=tensor([end for _, end in spans]),
        tables=[paged if isinstance(group.kind, Pages) else states for group in decoder.page_groups],
        slots=[tensor([sequence * PAGE_TOKENS + position for sequence, position in rows])] * len(decoder.page_groups),
        decodes=len(spans) if len(rows) == len(spans) else 0,
    )
