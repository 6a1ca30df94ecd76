"""Drafts from a sequence's own tokens: what followed the last time that its newest tokens occurred."""

from array import array
from typing import NamedTuple

import numpy as np

_MIXER = 0x9E3779B1  # multiplying by it spreads a sum over the high bits of 32
_LOW_32 = 0xFFFFFFFF
_SLOTS_FOR_EACH = 4  # n-gram, at least
_LONGEST_MATCH = 16  # that is told apart from longer ones


class Continuation(NamedTuple):
    tokens: list[int]
    matched: int  # tokens before it that are the sequence's newest too


class Ngrams:
    """A hash table from n-grams to the position after their latest occurrence. One that collides is forgotten."""

    def __init__(self, tokens: "array[int]", sizes: range) -> None:
        """`tokens` may grow between calls."""
        self._tokens, self._sizes = tokens, sizes
        self._room = self._indexed = 0  # the table is good for so many tokens, and has the positions before `_indexed`
        self._distance = 0  # from the latest continuation to the end of the sequence, as it then was

    def continuation(self, count: int) -> Continuation | None:
        """One that reaches the end of the sequence goes on with itself, as a repeated pattern would."""
        tokens, length = self._tokens, len(self._tokens)
        start, matched = length - self._distance, _LONGEST_MATCH
        # A passage that is still being copied needs no search.
        if not 0 < self._distance <= length - matched or tokens[start - matched : start] != tokens[-matched:]:
            matched, start = self._search()
            self._distance = length - start
        if matched < self._sizes.start:
            return None
        return Continuation((tokens[start : start + count].tolist() * count)[:count], matched)

    def _search(self) -> tuple[int, int]:
        """The longest match, and the position after it. The latest of equals wins."""
        length = len(self._tokens)
        if length > self._room:
            self._rebuild()
        for position in range(self._indexed, length):
            for slot in self._slots(position):
                self._table[slot] = position
        self._indexed = length
        found = {self._table[slot] for slot in self._slots(length)}
        return max([(self._match(position), position) for position in found], default=(0, 0))

    def _match(self, position: int) -> int:
        tokens, size, most = self._tokens, 0, min(position, _LONGEST_MATCH)
        while size < most and tokens[position - 1 - size] == tokens[-1 - size]:
            size += 1
        return size

    def _slots(self, position: int) -> list[int]:
        """Of the n-grams that end before `position`."""
        slots, mixed = [], 0
        for size in range(1, min(self._sizes.stop, position + 1)):
            mixed = (mixed + self._tokens[position - size] + 1) * _MIXER & _LOW_32
            if size >= self._sizes.start:
                slots.append(mixed >> self._shift)
        return slots

    def _rebuild(self) -> None:
        """`_slots` for all positions at once. It happens whenever the sequence has doubled."""
        length = self._indexed = len(self._tokens)
        self._room = 2 * length + 256
        bits = (self._room * len(self._sizes) * _SLOTS_FOR_EACH).bit_length()
        self._shift, table = 32 - bits, np.zeros(1 << bits, np.int32)
        tokens, mixed = np.array(self._tokens, np.uint64), np.zeros(length, np.uint64)
        for size in range(1, min(self._sizes.stop, length)):
            mixed[size:] = (mixed[size:] + tokens[:-size] + 1) * _MIXER & _LOW_32
            if size >= self._sizes.start:
                np.maximum.at(table, mixed[size:] >> self._shift, np.arange(size, length, dtype=np.int32))
        self._table = table.data
