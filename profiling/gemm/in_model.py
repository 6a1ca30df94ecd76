"""Times small-M tiles inside a model. Under PDL, a tile's worth also depends on how it fits beside its neighbours."""

from collections import Counter
from collections.abc import Iterator
from unittest.mock import patch

import torch

from cutlass_plans import Card, Choice, Plan, Spec, candidates, make_plan
from cutlass_plans.gemm import Tile
from cutlass_plans.weights import ceil_div
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.decoder import Decoder
from mirgemm.model.loading import load_decoder
from mirgemm.model.trial import batch_for, empty_pages
from mirgemm.profiling.timing import Replay
from mirgemm.profiling.whole_model.subject import open_subject

_BATCHES, _LAYERS, _CONTEXT = (1, 8, 16), 8, 600
_PASSES, _REPLAYS = 2, 7
_SELECTOR = "cutlass_plans.gemm.multiply.plan_on"  # a model has no way to choose a tile, and should have none


def timings(model: str, device: torch.device, within: float) -> Iterator[tuple[Spec, dict[str, float]]]:
    subject = open_subject(model, _LAYERS, False)
    decoder = load_decoder(subject.checkpoint, subject.options, device)
    for batch in _BATCHES:
        yield from _timings(decoder, batch, within)


def _timings(decoder: Decoder, sequences: int, within: float) -> Iterator[tuple[Spec, dict[str, float]]]:
    """One GEMM after another tries its tiles, and keeps the best. That one is given the best predicted time."""
    device, batch = decoder.device, batch_for(decoder, [(_CONTEXT - 1, _CONTEXT)] * sequences)
    pages = sequences + ceil_div(_CONTEXT, PAGE_TOKENS)
    layers = [empty_pages(decoder, pages) for _ in range(_LAYERS)]
    cache = [[layer[group] for layer in layers] for group in range(len(decoder.page_groups))]
    chosen: dict[Spec, Choice] = {}
    launches: Counter[Spec] = Counter()

    def plan_on(spec: Spec, _: int) -> Plan:
        launches[spec] += 1
        return make_plan(spec, device, chosen.get(spec))

    def microseconds() -> float:
        with patch(_SELECTOR, plan_on):
            return Replay([lambda: decoder.forward(batch, cache)], device, _PASSES).median_us(_REPLAYS)

    with patch(_SELECTOR, plan_on):
        decoder.forward(batch, cache)
    for spec, count in list(launches.items()):
        choices = candidates(spec, Card.of(device))
        times = {}
        for choice in choices:
            if isinstance(choice.tile, Tile) and choice.microseconds <= within * choices[0].microseconds:
                chosen[spec] = choice
                times[choice] = microseconds() / count
        chosen[spec] = min(times, key=times.__getitem__)
        rest = times[chosen[spec]] - choices[0].microseconds
        yield spec, {str(choice): round(us - rest, 2) for choice, us in times.items()}
