"""Turns steps in which every sequence decodes into rounds, where that pays. It holds no tensor."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from mirgemm.engine.generation import Generation
from mirgemm.engine.packing import Recipients, pack_step
from mirgemm.engine.scheduler import Chunk, Scheduler
from mirgemm.engine.shapes import Shapes
from mirgemm.engine.speculation import packing
from mirgemm.engine.speculation.adaptation import Acceptance, choose_counts
from mirgemm.engine.speculation.cost import cache_cost
from mirgemm.engine.speculation.ngrams import Ngrams
from mirgemm.engine.speculation.round import Guess
from mirgemm.engine.speculation.spec import SpeculationSpec
from mirgemm.engine.step import DraftPass, Step
from mirgemm.model.drafters import DFlash

_ROUND_OVERHEAD = 1.2  # a round's attention takes more launches, and the next step waits for the host


class Speculator:
    def __init__(self, spec: SpeculationSpec, scheduler: Scheduler[Generation], shapes: Shapes) -> None:
        self._spec, self._scheduler, self._shapes = spec, scheduler, shapes
        self._acceptance = Acceptance()
        self._ngrams: WeakKeyDictionary[Generation, Ngrams] = WeakKeyDictionary()
        self.drafted_tokens = self.accepted_tokens = 0

    def pack(self, chunks: list[Chunk[Generation]]) -> tuple[Step, Recipients, list[Guess]]:
        """A plain step has no guesses, and a round no recipients."""
        arena, drafter = self._scheduler.arena, self._spec.stand_in
        if guesses := self._guess(chunks):
            passes = self._passes(guesses)
            step = replace(packing.pack_round(guesses, arena, self._shapes), passes=passes)
            recipients = Recipients([], [], [])
        else:
            step, recipients = pack_step(chunks, arena, self._shapes)
        if drafter and drafter.is_sequential:
            step = packing.with_following(step, chunks, guesses, len(arena.pools))
        return step, recipients, guesses

    def keeps(self, guess: Guess, drafted: list[int]) -> bool:
        """Whether the sequence's newest token is its next draft, which is then kept. `drafted` are the drafter's."""
        if guess.kept == len(guess.drafts):
            return False
        draft = guess.drafts[guess.kept]
        is_right = guess.generation.tokens[-1] == (draft if draft >= 0 else drafted[~draft - self._shapes.most_draws])
        if length := self._spec.config.synthetic_acceptance_length:
            is_right = guess.kept + 1 < length
        guess.kept += is_right
        return is_right

    def settle(self, guesses: list[Guess]) -> None:
        for guess in guesses:
            guess.generation.drawn_at = guess.next_row
            self._scheduler.keep_drafts(guess.generation, guess.kept)
            self._acceptance.record(guess.kind, len(guess.drafts), guess.kept)
            self.drafted_tokens += len(guess.drafts)
            self.accepted_tokens += guess.kept

    def _guess(self, chunks: list[Chunk[Generation]]) -> list[Guess]:
        self._acceptance.fade()
        rows = sum([chunk.end - chunk.start for chunk in chunks])
        if rows >= self._shapes.most_draws or any(chunk.end <= chunk.sequence.prefill_end for chunk in chunks):
            return []
        guesses = [self._offer(chunk) for chunk in chunks]
        limits = [len(guess.drafts) for guess in guesses]
        if not any(limits):
            return []
        spec, batch = self._spec, len(chunks)
        cache = batch * cache_cost(self._scheduler.arena.layout.groups, sum([chunk.end for chunk in chunks]) / batch)
        plain = spec.target_cost(batch) + cache

        def slowdown(drafts: int, deepest: int) -> float:
            time = _ROUND_OVERHEAD * (spec.target_cost(rows + drafts) + cache)
            if (cost := spec.drafter_cost) and spec.stand_in:
                time += deepest * cost(batch) if spec.stand_in.is_sequential else cost(batch + drafts)
            return time / plain

        chances = [self._acceptance.chance(guess.kind) for guess in guesses]
        counts = choose_counts(
            chances, limits, self._shapes.most_draws - rows, slowdown if spec.config.adaptive else None
        )
        for guess, count in zip(guesses, counts, strict=True):
            del guess.drafts[count if count and self._scheduler.make_room_for_drafts(guess.chunk, count) else 0 :]
        return guesses if any(guess.drafts for guess in guesses) else []

    def _offer(self, chunk: Chunk[Generation]) -> Guess:
        """All that could be drafted. A drafter's tokens are not known yet."""
        generation, config = chunk.sequence, self._spec.config
        count = min(self._spec.drafts, self._scheduler.most_drafts(chunk))
        if self._spec.drafter:
            return Guess(chunk, [0] * count, 0)
        if generation not in self._ngrams:
            self._ngrams[generation] = Ngrams(generation.tokens, config.lookup_sizes)
        unseen = chunk.end - len(generation.tokens)  # the token of the step in flight
        found = self._ngrams[generation].continuation(unseen + count)
        if config.synthetic_acceptance_length:
            return Guess(chunk, generation.tokens[:count].tolist(), 0)
        # The longer the match, the likelier the drafts, so each power of two is a kind.
        return Guess(chunk, found.tokens[unseen:], found.matched.bit_length()) if found else Guess(chunk, [], 0)

    def _passes(self, guesses: list[Guess]) -> list[DraftPass]:
        arena, drafter = self._scheduler.arena, self._spec.stand_in
        if isinstance(drafter, DFlash):
            return packing.pack_block_pass(guesses, drafter.mask_token, arena, self._shapes)
        return packing.pack_sequential_passes(guesses, arena, self._shapes) if drafter else []
