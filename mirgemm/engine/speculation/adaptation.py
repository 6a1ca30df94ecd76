"""How many drafts a round gets: those that promise the most tokens for its time, and so perhaps none."""

from collections import defaultdict
from collections.abc import Callable, Sequence

_HOPE, _HOPE_TRIALS = 0.6, 3  # the chance of a draft when nothing is known, and the trials that this counts as
# Of the evidence, each step, so that a drafter that was given up is tried again. Such tries lose about
# _HOPE * _HOPE_TRIALS * (1 - _FADING) of the time: the dearer a round, the sooner it is given up.
_FADING = 0.998
_MOST_TRIALS = 64  # that are remembered


class Acceptance:
    """The chance that a draft is kept if the one before it was, for each kind of draft, from the recent rounds."""

    def __init__(self) -> None:
        self._evidence: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])  # kept, and tried

    def chance(self, kind: int) -> float:
        kept, tried = self._evidence[kind]
        return (kept + _HOPE * _HOPE_TRIALS) / (tried + _HOPE_TRIALS)

    def record(self, kind: int, drafted: int, kept: int) -> None:
        """Drafts after the first wrong one say nothing."""
        evidence = self._evidence[kind]
        evidence[0] += kept
        evidence[1] += min(kept + 1, drafted)

    def fade(self) -> None:
        for evidence in self._evidence.values():
            factor = _FADING * _MOST_TRIALS / max(evidence[1], _MOST_TRIALS)
            evidence[:] = evidence[0] * factor, evidence[1] * factor


def choose_counts(
    chances: Sequence[float], limits: Sequence[int], room: int, slowdown: Callable[[int, int], float] | None
) -> list[int]:
    """The drafts of each sequence, at most `room` in all. The likeliest come first.

    `slowdown(drafts in all, most of one sequence)` is a round's time over a plain step's. Without it, all are taken.
    """
    alike: defaultdict[float, list[int]] = defaultdict(list)
    for index, chance in enumerate(chances):
        alike[chance].append(index)
    depths = range(1, max(limits) + 1)
    counts = best = [0] * len(chances)
    tokens = best_speed = float(len(chances))
    taken = deepest = 0
    for gain, depth, chance in sorted(((each**depth, depth, each) for each in alike for depth in depths), reverse=True):
        if not (chosen := [index for index in alike[chance] if limits[index] >= depth][: room - taken]):
            continue
        counts = counts.copy()
        for index in chosen:
            counts[index] = depth
        tokens, taken, deepest = tokens + gain * len(chosen), taken + len(chosen), max(deepest, depth)
        if not slowdown:
            best = counts
        elif (speed := tokens / slowdown(taken, deepest)) > best_speed:
            best, best_speed = counts, speed
    return best
