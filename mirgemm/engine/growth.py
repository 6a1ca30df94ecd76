"""How much more of the cache the running sequences will want, so that none is admitted only to be preempted."""

from collections.abc import Sequence

import numpy as np

from mirgemm.engine.sequence import TokenSequence

_LONG_ANSWER = 256  # tokens. A shorter one is soon over, and so is admitted if its prompt fits.
_ANSWERS_REMEMBERED = 32


class Growth:
    """An answer is expected to be as long as the recent ones were, within the bounds of its request."""

    def __init__(self) -> None:
        self._usual_answer = 0.0

    def record(self, ended: TokenSequence) -> None:
        self._usual_answer += (ended.length - ended.prompt_length - self._usual_answer) / _ANSWERS_REMEMBERED

    def peak(self, running: Sequence[TokenSequence], newcomer: TokenSequence) -> int:
        """The most tokens that they will hold at once beyond their lengths. Those that end make room for the rest."""
        if not running or self._remaining(newcomer) < _LONG_ANSWER:
            return 0
        fields = [(self._remaining(each), each.length, 1 + len(each.forks)) for each in (*running, newcomer)]
        remaining, lengths, samples = np.array(sorted(fields)).T
        alive, released = samples[::-1].cumsum()[::-1], lengths.cumsum() - lengths  # just before each one ends
        return int((alive * remaining - released).max())

    def _remaining(self, sequence: TokenSequence) -> int:
        expected = max(sequence.prompt_length + int(self._usual_answer), sequence.least_length)
        return max(min(expected, sequence.final_length) - sequence.length, 0)
