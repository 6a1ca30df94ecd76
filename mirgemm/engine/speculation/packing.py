"""From a round's guesses to the arrays of its step, and of its drafter's passes."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mirgemm.engine.generation import Generation
from mirgemm.engine.packing import pack_message, pack_policies, pack_rows, split_chunks, tokens_of
from mirgemm.engine.pages import Arena
from mirgemm.engine.scheduler import Chunk
from mirgemm.engine.shapes import Shapes
from mirgemm.engine.speculation.round import Guess
from mirgemm.engine.step import DraftPass, Draws, Step


@dataclass(frozen=True)
class RoundPacker:
    """Positions are those of the chunks, as if the round in flight kept no draft. The GPU adds those that it keeps."""

    guesses: list[Guess]
    arena: Arena
    shapes: Shapes
    unsettled: Collection[Generation]  # the sequences of that round

    def step(self, passes: Sequence[DraftPass], forced: int) -> Step:
        """Every row is drawn from."""
        chunks, tokens = [], array("i")
        for guess in self.guesses:
            guess.row = len(tokens)
            tokens += tokens_of([guess.chunk])
            tokens.extend(guess.drafts)
            chunks.append(_moved(guess.chunk, 0, len(guess.drafts)))
        rows, shape = np.arange(len(tokens), dtype=np.int32), self.shapes.verifying(len(tokens), len(chunks))
        message, longest = pack_message([], chunks, tokens, shape, self.arena, self.unsettled)
        copies, self.arena.copies = self.arena.copies, []
        graphed, follows_round = self.shapes.graphs, bool(self.unsettled)
        return Step(shape, graphed, message, longest, copies, (), rows, follows_round, len(chunks), forced, passes)

    def sequential_passes(self) -> list[DraftPass]:
        """Replaces the drafts by their places. The longest go first, so that a sequence has one row in all passes."""
        guesses, passes, place = sorted(self.guesses, key=lambda guess: -len(guess.drafts)), [], self.shapes.most_draws
        tokens = tokens_of([guess.chunk for guess in guesses])
        for depth in range(len(guesses[0].drafts)):
            guesses = [guess for guess in guesses if len(guess.drafts) > depth]
            # The row whose token is at position p + 1 has position p.
            chunks = [_moved(guess.chunk, depth - 1, depth - 1) for guess in guesses]
            shape, graphed = self.shapes.choose(len(chunks), len(chunks), 0)
            message, longest = pack_message(chunks, [], tokens[: len(chunks)], shape, self.arena, self.unsettled)
            generations = [guess.generation for guess in guesses]
            sources = None if depth else np.array([generation.drawn_at for generation in generations])
            passes.append(DraftPass(shape, graphed, message, longest, pack_policies(generations), len(chunks), sources))
            tokens = array("i", range(~place, ~(place + len(chunks)), -1))
            for guess, token in zip(guesses, tokens, strict=True):
                guess.drafts[depth] = token
            place += len(chunks)
        return passes

    def block_pass(self, mask_token: int) -> DraftPass:
        """Replaces the drafts by their places. A block is the newest token, and a mask token for each draft."""
        chunks, tokens, rows = [], array("i"), []
        for guess in self.guesses:
            if count := len(guess.drafts):
                tokens += tokens_of([guess.chunk])
                guess.drafts = [~(self.shapes.most_draws + len(tokens) + index) for index in range(count)]
                tokens.extend([mask_token] * count)
                chunks.append(_moved(guess.chunk, 0, count))
                rows += [guess.generation] * (1 + count)
        shape = self.shapes.verifying(len(rows), len(chunks))
        message, longest = pack_message([], chunks, tokens, shape, self.arena, self.unsettled)
        return DraftPass(shape, self.shapes.graphs, message, longest, pack_policies(rows), len(chunks))


def _moved(chunk: Chunk[Generation], start: int, end: int) -> Chunk[Generation]:
    return Chunk(chunk.sequence, chunk.start + start, chunk.end + end, chunk.draws)


def pack_round_draws(guesses: Sequence[Guess], vocab_size: int) -> Draws:
    """Their earlier tokens must have been committed."""
    rows: list[Generation] = []
    positions: list[int] = []
    for guess in guesses:
        generation, count = guess.generation, 1 + len(guess.drafts)
        generation.drawn_at = guess.row
        positions += range(len(generation.tokens), len(generation.tokens) + count)
        rows += [generation] * count
    drafts = {guess.generation: len(guess.drafts) for guess in guesses if not guess.generation.edits_on_host}
    return pack_rows(rows, positions, [guess.generation for guess in guesses], vocab_size, drafts)


def pack_following(chunks: Sequence[Chunk[Generation]]) -> np.ndarray:
    """For `Step.following`."""
    tokens, draws = array("i"), 0
    for generation, start, end, drawing in (each for part in split_chunks(chunks) for each in part):
        tokens += generation.tokens[start + 1 : end]
        tokens.append(~draws if drawing else generation.tokens[min(end, len(generation.tokens) - 1)])
        draws += len(drawing)
    return np.frombuffer(tokens, np.int32)
