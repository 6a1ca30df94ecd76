"""Decides what each step computes: continuous batching, chunked prefill, the prefix cache and preemption."""

from collections import deque
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from mirgemm.engine.pages import PagePool, PageTable, most_pages
from mirgemm.engine.sequence import TokenSequence
from mirgemm.model.batch import PAGE_TOKENS

S = TypeVar("S", bound=TokenSequence)


class Chunk(NamedTuple, Generic[S]):
    """The positions of one sequence that a step computes."""

    sequence: S
    start: int
    end: int
    samples: bool  # whether a new token is drawn after the last of them


class Scheduler(Generic[S]):
    """First come, first served; when pages run out, the youngest sequence gives up its own and is recomputed later.

    Each pool must have room for the longest sequence alone, so that the oldest one always goes on. Between two calls
    of `schedule`, the caller launches the new step, and then appends the tokens of the step before it.
    """

    def __init__(self, pools: Sequence[PagePool], max_sequences: int, max_tokens: int, prefix_caching: bool) -> None:
        self.pools, self.prefix_caching = pools, prefix_caching
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def retire(self) -> None:
        """Takes back the pages of sequences that need no further step. Steps run in order, so reuse is safe at once."""
        running = []
        for sequence in self.running:
            if sequence.finished or (sequence.length == sequence.final_length and sequence.fully_scheduled):
                self._release(sequence)
            else:
                running.append(sequence)
        self.running = running
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()

    def schedule(self) -> list[Chunk[S]]:
        self.retire()
        preemptions = self.preemptions
        chunks = self._continue_running()
        if self.waiting and self.preemptions == preemptions:
            self._admit_waiting(chunks)
        return chunks

    def _continue_running(self) -> list[Chunk[S]]:
        """Only the youngest can be in the middle of a prompt, so every decoding sequence has its token each step."""
        chunks, budget = [], self.max_tokens
        for sequence in self.running:  # preemption shortens this list from its end
            end = min(sequence.length, sequence.computed + budget)
            if end == sequence.computed or (end > sequence.room and not self._make_room(sequence, end)):
                break
            budget -= end - sequence.computed
            chunks.append(self._advance(sequence, end))
        return chunks

    def _make_room(self, sequence: S, end: int) -> bool:
        self._publish(sequence)
        for table in sequence.tables:
            table.slide(sequence.computed)
        while any(table.lacks(end) > table.pool.free for table in sequence.tables):
            youngest = self.running.pop()
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        for table in sequence.tables:
            table.grow(end)
        # After a longer chunk, the next step has pages to publish and to give back.
        sequence.room = end + -end % PAGE_TOKENS if end == sequence.computed + 1 else 0
        return True

    def _admit_waiting(self, chunks: list[Chunk[S]]) -> None:
        budget = self.max_tokens - sum(chunk.end - chunk.start for chunk in chunks)
        # A page can be shared only from the step after the one that fills it. Waiting beats computing it twice.
        filling = {key for chunk in chunks if chunk.end - chunk.start > 1 for key in self._filled_by(chunk)}
        deferred: list[S] = []
        while self.waiting and budget and len(self.running) + len(deferred) < self.max_sequences:
            sequence = self.waiting.popleft()
            if sequence.finished:
                continue
            keys = self._reusable_keys(sequence)
            cached = self._cached_pages(keys)
            if cached < len(keys) and keys[cached] in filling:
                deferred.append(sequence)
                continue
            if not self._fits(sequence, keys[:cached]):
                deferred.append(sequence)
                break
            chunks.append(self._start(sequence, keys[:cached], budget))
            budget -= chunks[-1].end - chunks[-1].start
            filling.update(self._filled_by(chunks[-1]))
        self.waiting.extendleft(reversed(deferred))

    def _fits(self, sequence: S, cached: list[bytes]) -> bool:
        """Whether its whole prompt fits, with a page to spare for each running sequence, or it would soon be undone."""
        for pool in self.pools:
            shared = (pool.find(key) for key in cached[pool.first_needed(len(cached) * PAGE_TOKENS) :])
            # Windowed pages that others hold too stay held when it moves on, so they are no saving.
            held = sum(page is not None and pool.holders[page] > 0 for page in shared) if pool.window is None else 0
            if most_pages(sequence.length, pool.window, self.max_tokens) - held + len(self.running) > pool.free:
                return False
        return True

    def _start(self, sequence: S, cached: list[bytes], budget: int) -> Chunk[S]:
        sequence.computed, sequence.published = len(cached) * PAGE_TOKENS, len(cached)
        end = min(sequence.length, sequence.computed + budget)
        for pool in self.pools:
            first = pool.first_needed(sequence.computed)
            sequence.tables.append(PageTable(pool, cached[first:], first))
            sequence.tables[-1].grow(end)
        self.running.append(sequence)
        return self._advance(sequence, end)

    def _advance(self, sequence: S, end: int) -> Chunk[S]:
        samples = end == sequence.length and end < sequence.final_length
        start, sequence.computed = sequence.computed, end
        sequence.length += samples
        if end > sequence.reusable:
            sequence.reusable = end
        return Chunk(sequence, start, end, samples)

    def _release(self, sequence: S) -> None:
        self._publish(sequence)
        for table in sequence.tables:
            table.release()
        sequence.tables, sequence.computed, sequence.room = [], 0, 0

    def _publish(self, sequence: S) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        if self.prefix_caching and full > sequence.published:
            keys = sequence.page_keys(full)
            for table in sequence.tables:
                for index in range(sequence.published, full):
                    table.pool.publish(table.pages[index - table.first], keys[index])
            sequence.published = full

    def _reusable_keys(self, sequence: S) -> list[bytes]:
        count = min(sequence.reusable, sequence.length - 1) // PAGE_TOKENS if self.prefix_caching else 0
        return sequence.page_keys(count)[:count]

    def _filled_by(self, chunk: Chunk[S]) -> list[bytes]:
        count = chunk.end // PAGE_TOKENS if self.prefix_caching else 0
        return chunk.sequence.page_keys(count)[chunk.start // PAGE_TOKENS : count]

    def _cached_pages(self, keys: list[bytes]) -> int:
        """The longest prefix, in pages, after which every pool has all that the next token attends to."""
        longest, run_starts = 0, [0] * len(self.pools)
        for count, key in enumerate(keys, 1):
            usable = True
            for group, pool in enumerate(self.pools):
                if pool.find(key) is None:
                    if pool.window is None:
                        return longest
                    run_starts[group] = count
                usable &= run_starts[group] <= pool.first_needed(count * PAGE_TOKENS)
            if usable:
                longest = count
        return longest
