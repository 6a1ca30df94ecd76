"""Decides what each step computes: continuous batching, chunked prefill and preemption. It holds no tensor."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

from mirgemm.engine.growth import Growth
from mirgemm.engine.pages import Arena
from mirgemm.engine.prefixes import Match, PrefixCache
from mirgemm.engine.sequence import TokenSequence
from mirgemm.engine.tables import most_pages, pages_for
from mirgemm.model.cache import PAGE_TOKENS

S = TypeVar("S", bound=TokenSequence)


class Chunk(NamedTuple, Generic[S]):
    """The positions of one sequence that a step computes."""

    sequence: S
    start: int
    end: int
    draws: list[S]  # who draws a token after the last of them: nobody, the sequence, or also its forks


class Scheduler(Generic[S]):
    """First come, first served; when pages run out, the youngest sequence gives up its own and is recomputed later.

    The arena must have room for the longest sequence alone, so that the oldest one always goes on. Between two calls
    of `schedule`, the caller makes the arena's copies, launches the step, and appends the tokens of the step before it.
    """

    def __init__(self, arena: Arena, max_sequences: int, max_tokens: int, prefix_caching: bool) -> None:
        self.arena, self._prefixes = arena, PrefixCache(arena, prefix_caching)
        self.max_sequences, self.max_tokens = max_sequences, max_tokens
        self._growth = Growth()
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0

    def add(self, samples: list[S]) -> None:
        """Sequences with one prompt. It is computed once for as many of them as fit in a step."""
        for first in range(0, len(samples), self.max_sequences):
            leader, *forks = samples[first : first + self.max_sequences]
            leader.forks = forks
            if first:
                leader.cached = 0  # so that only the first leader counts the prompt
            self.waiting.append(leader)

    def schedule(self) -> list[Chunk[S]]:
        """Every running sequence has a chunk, unless it sits this step out."""
        self._retire()
        preemptions = self.preemptions
        chunks = self._continue_running()
        if self.waiting and self.preemptions == preemptions:
            self._admit_waiting(chunks)
        for chunk in chunks:
            if chunk.sequence.forks and chunk.draws:
                self._fork(chunk)
        return chunks

    def most_drafts(self, chunk: Chunk[S]) -> int:
        """How many drafts may follow a chunk that draws, those of the round in flight included.

        They stop short of a position at which a state is to be kept, so that the step which ends there is known.
        """
        sequence = chunk.sequence
        return max(min(sequence.final_length, self._prefixes.next_snapshot(sequence)) - sequence.length, 0)

    def make_room_for_drafts(self, chunk: Chunk[S], count: int) -> bool:
        """Returns whether it could. Nobody is preempted for them, and they do not count as computed.

        The next step is scheduled as if none were kept, so the room for its row is made here too.
        """
        tables, span = chunk.sequence.tables, (chunk.end, chunk.end + count + 1)
        lacking = [0 if table.pool.is_state else table.lacks(*span) for table in tables]
        if any(lacking) and not self.arena.fits(lacking):
            return False
        for table, pages in zip(tables, lacking, strict=True):
            if pages:
                table.grow(*span)
        return True

    def keep_drafts(self, sequence: S, count: int) -> None:
        """By now the next step may have been scheduled, or the sequence preempted."""
        sequence.length += count
        if sequence.tables:
            sequence.computed += count

    def clear(self) -> None:
        """Forgets the running sequences and the prefix cache, after a step that may have left pages half written."""
        self.running = []
        self.arena.clear()
        self._prefixes = PrefixCache(self.arena, self._prefixes.enabled)

    def _retire(self) -> None:
        """Takes back the pages of sequences that need no further step. Steps run in order, so reuse is safe at once."""
        running = []
        for sequence in self.running:
            if sequence.finished or (sequence.length == sequence.final_length and sequence.fully_scheduled):
                self._growth.record(sequence)
                self._release(sequence)
            else:
                running.append(sequence)
        self.running = running
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()

    def _continue_running(self) -> list[Chunk[S]]:
        chunks, spare = [], self.max_tokens - len(self.running)  # rows, beyond the one that each sequence is sure of
        for sequence in self.running:  # preemption shortens this list from its end
            if sequence.sits_out():
                sequence.prefill_end = sequence.length
                continue
            start = sequence.computed
            end = min(sequence.length, start + 1 + spare)
            if end > sequence.room and not (end := self._make_room(sequence, end)):
                break
            spare -= end - start - 1
            chunks.append(self._advance(sequence, end))
        return chunks

    def _make_room(self, sequence: S, end: int) -> int:
        """Returns where the chunk ends, or 0 if the sequence itself had to give way."""
        start, tables = sequence.computed, sequence.tables
        for table in tables:
            if table.pool.is_state:
                table.slide(start)
        self._prefixes.publish(sequence)
        end = min([end, *sequence.snapshots[-1:]])
        for table in tables:
            table.slide(start)
        while not self.arena.fits([table.lacks(start, end) for table in tables]):
            youngest = self.running.pop()
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return 0
        for table in tables:
            table.grow(start, end)
        # After a longer chunk, or one that left an old state behind, the next has pages to publish and to give back.
        settled = end == start + 1 and not any(table.pool.is_state and len(table.pages) > 1 for table in tables)
        sequence.room = end + -end % PAGE_TOKENS if settled else 0
        return end

    def _admit_waiting(self, chunks: list[Chunk[S]]) -> None:
        seats = sum([1 + len(sequence.forks) for sequence in self.running])
        budget = self.max_tokens - sum([chunk.end - chunk.start for chunk in chunks])
        # A page can be shared only from the step after the one that fills it.
        filling = {
            key for each in chunks if each.end - each.start > 1 for key in self._prefixes.keys_between(*each[:3])
        }
        deferred: list[S] = []
        while self.waiting and budget and seats + len(self.waiting[0].forks) < self.max_sequences:
            sequence = self.waiting.popleft()
            if sequence.finished:
                continue
            seats += 1 + len(sequence.forks)
            match = self._prefixes.match(sequence)
            if self._prefixes.awaited_key(match) in filling:
                deferred.append(sequence)
            elif self._fits(sequence, match):
                chunks.append(chunk := self._start(sequence, match, budget))
                budget -= chunk.end - chunk.start
                filling.update(self._prefixes.keys_between(*chunk[:3]))
            else:
                deferred.append(sequence)
                break
        self.waiting.extendleft(reversed(deferred))

    def _fits(self, sequence: S, match: Match) -> bool:
        """Whether its prompt and the expected answers fit, with a page to spare for each other sequence."""
        forks = len(sequence.forks) if self.running else 0  # alone, it must start in any case
        more = []
        for pool in self.arena.pools:
            if pool.is_state:
                more.append(1 + bool(match.usable) + forks)
                continue
            # Windowed pages that others hold too stay held when it moves on, so they are no saving.
            shared = pool.find_leading(match.keys[: match.usable] if pool.window is None else ())
            held = sum([pool.holders[page] > 0 for page in shared])
            more.append(most_pages(sequence.length, pool.window, self.max_tokens) - held + len(self.running) + forks)
        if not self.arena.fits(more):
            return False
        growth = pages_for(self._growth.peak(self.running, sequence))
        grows = [not pool.is_state and pool.window is None for pool in self.arena.pools]
        return not growth or self.arena.fits([pages + growth * own for pages, own in zip(more, grows, strict=True)])

    def _start(self, sequence: S, match: Match, budget: int) -> Chunk[S]:
        self._prefixes.reuse(sequence, match)
        sequence.prefill_end = sequence.length
        if sequence.cached is None:
            sequence.cached = sequence.computed
            self.prompt_tokens += sequence.prompt_length
            self.cached_tokens += sequence.cached
        end = min(sequence.length, sequence.computed + budget, *sequence.snapshots[-1:])
        for table in sequence.tables:
            table.grow(sequence.computed, end)
        self.running.append(sequence)
        return self._advance(sequence, end)

    def _advance(self, sequence: S, end: int) -> Chunk[S]:
        start, sequence.computed = sequence.computed, end
        if end > sequence.reusable:
            sequence.reusable = end
        if end < sequence.length or end == sequence.final_length:
            sequence.prefill_end = sequence.length
            return Chunk(sequence, start, end, [])
        sequence.length += 1
        return Chunk(sequence, start, end, [sequence])

    def _fork(self, chunk: Chunk[S]) -> None:
        leader = chunk.sequence
        for fork in leader.forks:
            fork.follow(leader)
        self.running += leader.forks
        chunk.draws.extend(leader.forks)
        leader.forks, leader.room = [], 0

    def _release(self, sequence: S) -> None:
        self._prefixes.publish(sequence)
        for table in sequence.tables:
            table.release()
        sequence.tables, sequence.computed, sequence.room = [], 0, 0
