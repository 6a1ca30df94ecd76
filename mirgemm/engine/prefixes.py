"""The prefix cache: what a sequence offers to later ones, and how much of a prompt is there already.

Keys and values can be reused up to any full page. A recurrent state cannot be cut back, so snapshots of it are kept
where a later prompt is likely to part from this one.
"""

from typing import NamedTuple

from mirgemm.engine.pages import Arena
from mirgemm.engine.sequence import TokenSequence
from mirgemm.engine.tables import PageTable, StateTable, first_needed
from mirgemm.model.cache import PAGE_TOKENS

# A snapshot in a prompt ends a chunk, and takes the memory of thousands of tokens. All of these are in tokens.
_LEAST_SAVING = 64  # of a snapshot, over the one before it
_PROMPT_TAILS = 128, 512  # what the next turn's template, or another question on the same text, may change
_PROMPT_INTERVAL = 4096
_ANSWER_INTERVAL = 256  # only an answer's latest snapshot is kept


class Match(NamedTuple):
    keys: list[bytes]  # of the pages that the sequence may reuse
    usable: int  # pages after which every group has all that the next token needs
    seen: int  # pages that an earlier prompt had too, with a snapshot or without


class PrefixCache:
    def __init__(self, arena: Arena, enabled: bool) -> None:
        self._arena, self.enabled = arena, enabled
        self._unwindowed = [pool for pool in arena.pools if not pool.is_state and pool.window is None]
        self._windowed = [pool for pool in arena.pools if pool.window is not None]
        self._states = [pool for pool in arena.pools if pool.is_state]

    def match(self, sequence: TokenSequence) -> Match:
        count = min(sequence.reusable, sequence.length - 1) // PAGE_TOKENS if self.enabled else 0
        keys = sequence.page_keys(count)[:count]
        count = min([len(keys), *(len(pool.find_leading(keys)) for pool in self._unwindowed)])
        seen = next((end for end in range(count, 0, -1) if self._has_windows(keys, end)), 0)
        with_states = (end for end in range(seen, 0, -1) if self._has_states(keys[end - 1]))
        return Match(keys, next((end for end in with_states if self._has_windows(keys, end)), 0), seen)

    def awaited_key(self, match: Match) -> bytes | None:
        """If another sequence is computing the page with this key, waiting for it beats computing it twice."""
        index = match.usable + (_LEAST_SAVING // PAGE_TOKENS - 1 if self._states else 0)
        return match.keys[index] if index < len(match.keys) else None

    def keys_between(self, sequence: TokenSequence, start: int, end: int) -> list[bytes]:
        """Of the pages that computing these positions fills."""
        count = end // PAGE_TOKENS if self.enabled else 0
        return sequence.page_keys(count)[start // PAGE_TOKENS : count]

    def reuse(self, sequence: TokenSequence, match: Match) -> None:
        """Gives a sequence its tables, with the usable pages in them."""
        start = sequence.computed = match.usable * PAGE_TOKENS
        sequence.published = match.usable
        for pool in self._arena.pools:
            first = max(match.usable - 1, 0) if pool.is_state else first_needed(start, pool.window)
            pages = pool.find_leading(match.keys[first : match.usable])
            sequence.tables.append(StateTable(pool, pages) if pool.is_state else PageTable(pool, pages, first))
        sequence.snapshots = _snapshots(sequence, match) if self._states and self.enabled else []

    def next_snapshot(self, sequence: TokenSequence) -> int:
        """Where its answer's state is next to be kept, which may be where its latest chunk ends."""
        keeps = self._states and self.enabled
        return sequence.computed + -sequence.computed % _ANSWER_INTERVAL if keeps else sequence.final_length

    def publish(self, sequence: TokenSequence) -> None:
        """Offers what earlier steps computed. Call it before the sequence's next chunk if the last one ended a page."""
        position = sequence.computed
        full = min(position, len(sequence.tokens)) // PAGE_TOKENS
        planned = sequence.snapshots[-1:] == [position] and bool(sequence.snapshots.pop())
        if not self.enabled or full <= sequence.published:
            return
        keys = sequence.page_keys(full)
        for table in sequence.tables:
            if not table.pool.is_state:
                for index in range(sequence.published, full):
                    table.pool.publish(table.pages[index - table.first], keys[index])
        sequence.published = full
        in_answer = position > sequence.prompt_length and position % _ANSWER_INTERVAL == 0
        if self._states and (planned or in_answer) and position == full * PAGE_TOKENS:
            self._keep_states(sequence, keys[full - 1])

    def _has_windows(self, keys: list[bytes], count: int) -> bool:
        """Whether the windowed groups have all that the token after `count` pages needs."""
        return all(
            pool.find(keys[index]) is not None
            for pool in self._windowed
            for index in range(first_needed(count * PAGE_TOKENS, pool.window), count)
        )

    def _has_states(self, key: bytes) -> bool:
        return all(pool.find(key) is not None for pool in self._states)

    def _keep_states(self, sequence: TokenSequence, key: bytes) -> None:
        """Unless there is no room for the sequence to go on in other pages."""
        if not self._arena.fits([pool.is_state for pool in self._arena.pools]):
            return
        earlier = sequence.computed - _ANSWER_INTERVAL
        outdated = sequence.page_keys(0)[earlier // PAGE_TOKENS - 1] if earlier > sequence.prompt_length else None
        for table in sequence.tables:
            if table.pool.is_state:
                table.pool.publish(table.pages[-1], key)
                if outdated in table.pool.idle:
                    table.pool.evict(outdated)


def _snapshots(sequence: TokenSequence, match: Match) -> list[int]:
    """The nearest last."""
    wanted = [match.seen * PAGE_TOKENS, sequence.shared_prefix, *range(0, sequence.prompt_length, _PROMPT_INTERVAL)]
    wanted += [sequence.prompt_length - tail for tail in _PROMPT_TAILS]
    kept = [sequence.computed]
    for position in sorted(each - each % PAGE_TOKENS for each in wanted):
        if kept[-1] + _LEAST_SAVING <= position < sequence.length:
            kept.append(position)
    return kept[:0:-1]
