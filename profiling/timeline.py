"""Where a stretch of GPU time went: to which kernel, or to a gap between two."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

LONGEST_BLOCK = 48  # launches; a longer period is a whole step of a chunked prefill, not a layer


class Launch(NamedTuple):
    """One kernel, copy or fill as it ran on the GPU."""

    name: str
    blocks: int
    start_us: float
    duration_us: float


@dataclass(frozen=True)
class Charge:
    """A launch's part of the elapsed time.

    With PDL a kernel starts early and waits, so durations overlap and add up to too much. A launch is
    charged only for the time after all earlier ones have ended; these times and the gaps add up to the whole.
    """

    name: str
    blocks: int
    own_us: float
    gap_us: float  # the GPU idled this long before it


def charges(launches: Iterable[Launch]) -> Iterator[Charge]:
    ordered = sorted(launches, key=lambda launch: launch.start_us)
    busy_until = ordered[0].start_us if ordered else 0.0
    for name, blocks, start, duration in ordered:
        end = max(start + duration, busy_until)
        yield Charge(name, blocks, own_us=end - max(start, busy_until), gap_us=max(start - busy_until, 0.0))
        busy_until = end


def repeated_block(sequence: Sequence[Charge]) -> tuple[int, list[Charge]]:
    """The run of launches that repeats longest (in a model, a layer): how often, and each one's mean charge.

    One binary serves many products, so only its place in the layer tells which product a launch is.
    """
    kinds = [(charge.name, charge.blocks) for charge in sequence]
    longest, first, period = 0, 0, 1
    for shift in range(1, min(len(kinds) // 2, LONGEST_BLOCK) + 1):
        index = 0
        for same, run in groupby(a == b for a, b in zip(kinds, kinds[shift:], strict=False)):
            length = len(list(run))
            if same and length >= shift and length > longest:
                longest, first, period = length, index, shift
            index += length
    if not longest:
        return 0, []
    repeats = longest // period + 1
    places = [sequence[first + place :: period][:repeats] for place in range(period)]
    return repeats, [
        Charge(each[0].name, each[0].blocks, fmean(c.own_us for c in each), fmean(c.gap_us for c in each))
        for each in places
    ]
