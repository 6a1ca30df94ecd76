"""Turns steps in which every sequence decodes into rounds, where that pays. It holds no tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from mirgemm.engine.generation import Generation
from mirgemm.engine.packing import Recipients, pack_step
from mirgemm.engine.scheduler import Chunk, Scheduler
from mirgemm.engine.shapes import Shapes
from mirgemm.engine.speculation.adaptation import Acceptance, choose_counts
from mirgemm.engine.speculation.cost import ROUND_OVERHEAD, cache_cost, waiting_cost
from mirgemm.engine.speculation.ngrams import Ngrams
from mirgemm.engine.speculation.packing import RoundPacker, pack_following
from mirgemm.engine.speculation.round import Guess
from mirgemm.engine.speculation.spec import SpeculationSpec
from mirgemm.engine.step import Step
from mirgemm.model.drafters import DFlash


class Speculator:
    def __init__(self, spec: SpeculationSpec, scheduler: Scheduler[Generation], shapes: Shapes) -> None:
        self._spec, self._scheduler, self._shapes = spec, scheduler, shapes
        self.config = spec.config  # the benchmark replaces it, to time several acceptances without loading again
        self._acceptance = Acceptance()
        self._ngrams: WeakKeyDictionary[Generation, Ngrams] = WeakKeyDictionary()
        self.drafted_tokens = self.accepted_tokens = 0

    def pack(self, chunks: list[Chunk[Generation]], in_flight: Sequence[Guess]) -> tuple[Step, Recipients, list[Guess]]:
        """`in_flight` are the guesses of the step before. A plain step has no guesses, and a round no recipients."""
        arena, drafter = self._scheduler.arena, self._spec.stand_in
        unsettled = {guess.generation: guess.drafts for guess in in_flight}
        if not (guesses := self._guess(chunks, unsettled)):
            step, recipients = pack_step(chunks, arena, self._shapes, unsettled)
            if drafter and drafter.is_sequential and not step.shape.is_decode:
                step = replace(step, following=pack_following(chunks))
            return step, recipients, []
        packer = RoundPacker(guesses, arena, self._shapes, unsettled)
        if isinstance(drafter, DFlash):
            passes = [packer.block_pass(drafter.mask_token)]
        else:
            passes = packer.sequential_passes() if drafter else []
        return packer.step(passes, self.config.synthetic_acceptance_length or 0), Recipients([], [], []), guesses

    def settle(self, guesses: Sequence[Guess], counts: Sequence[int]) -> None:
        """The books follow the GPU's `counts` of kept drafts, even for a sequence that has ended among them."""
        for guess, kept in zip(guesses, counts, strict=True):
            guess.generation.drawn_at = guess.row + kept
            self._scheduler.keep_drafts(guess.generation, kept)
            if self.config.adaptive:
                self._acceptance.record(guess.kind, len(guess.drafts), kept)
            self.drafted_tokens += len(guess.drafts)
            self.accepted_tokens += guess.taken

    def _guess(self, chunks: list[Chunk[Generation]], unsettled: Mapping[Generation, list[int]]) -> list[Guess]:
        self._acceptance.fade()
        spec, batch = self._spec, len(chunks)
        if batch >= self._shapes.most_draws or any(chunk.end <= chunk.sequence.prefill_end for chunk in chunks):
            return []
        guesses = [self._offer(chunk, unsettled.get(chunk.sequence, ())) for chunk in chunks]
        limits = [len(guess.drafts) for guess in guesses]
        if not any(limits):
            return []
        groups, length = self._scheduler.arena.layout.groups, sum([chunk.end for chunk in chunks]) / batch
        plain = spec.target_cost(batch) + batch * cache_cost(groups, length)
        fixed = batch * cache_cost(groups, length, verifies=True)
        if any(guess.drafts and guess.generation.edits_on_host for guess in guesses):
            fixed += waiting_cost(plain)

        def slowdown(drafts: int, deepest: int) -> float:
            time = spec.target_cost(batch + drafts) + fixed
            if (cost := spec.drafter_cost) and spec.stand_in:
                time += deepest * cost(batch) if spec.stand_in.is_sequential else cost(batch + drafts)
            return ROUND_OVERHEAD * time / plain

        chances = [self._acceptance.chance(guess.kind) for guess in guesses]
        room = self._shapes.most_draws - batch
        counts = choose_counts(chances, limits, room, slowdown if self.config.adaptive else None)
        for guess, count in zip(guesses, counts, strict=True):
            ahead = len(unsettled.get(guess.generation, ())) + count
            del guess.drafts[count if count and self._scheduler.make_room_for_drafts(guess.chunk, ahead) else 0 :]
        return guesses if any(guess.drafts for guess in guesses) else []

    def _offer(self, chunk: Chunk[Generation], unsettled: Sequence[int]) -> Guess:
        """All that could be drafted behind the `unsettled` drafts. A drafter's tokens are not known yet."""
        generation = chunk.sequence
        count = max(min(self._spec.drafts, self._scheduler.most_drafts(chunk) - len(unsettled)), 0)
        if self._spec.drafter:
            return Guess(chunk, [0] * count, 0)
        if not (ngrams := self._ngrams.get(generation)):
            ngrams = self._ngrams[generation] = Ngrams(generation.tokens, self.config.lookup_sizes)
        unseen = chunk.end - len(generation.tokens)  # the draw of the step in flight
        found = ngrams.continuation(len(unsettled) + unseen + count)
        if self.config.synthetic_acceptance_length:  # tokens that differ, so that they choose different experts
            first = chunk.end * count % max(generation.prompt_length - count, 1)
            return Guess(chunk, generation.tokens[first : first + count].tolist(), 0)
        if not found:
            return Guess(chunk, [], 0)
        # If the continuation is right, the round in flight keeps its drafts for as long as they agree with it.
        agreed = next((depth for depth, token in enumerate(unsettled) if token != found.tokens[depth]), len(unsettled))
        # Drafts are likelier after a longer match, and less likely if they count on others.
        kind = 2 * found.matched.bit_length() + bool(agreed)
        return Guess(chunk, found.tokens[agreed + unseen :][:count], kind)
