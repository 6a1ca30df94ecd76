"""From a round's guesses to the arrays of its step, and of its drafter's passes."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mirgemm.engine.generation import Generation
from mirgemm.engine.kernels.unpack import with_tokens
from mirgemm.engine.packing import pack_message, pack_policies, pack_rows, split_chunks, tokens_of
from mirgemm.engine.pages import Arena
from mirgemm.engine.scheduler import Chunk
from mirgemm.engine.shapes import Shapes
from mirgemm.engine.speculation.round import Guess
from mirgemm.engine.step import DraftPass, Draws, Step


def pack_round(guesses: list[Guess], arena: Arena, shapes: Shapes) -> Step:
    """Every row is drawn from."""
    chunks, tokens = [], array("i")
    for guess in guesses:
        tokens += tokens_of([guess.chunk])
        guess.row = len(tokens) - 1
        tokens.extend(guess.drafts)
        chunks.append(guess.chunk._replace(end=guess.chunk.end + len(guess.drafts)))
    rows, shape = np.arange(len(tokens), dtype=np.int32), shapes.verifying(len(tokens), len(chunks))
    message, longest = pack_message([], chunks, tokens, shape, arena, [len(guess.drafts) for guess in guesses])
    copies, arena.copies = arena.copies, []
    return Step(shape, shapes.graphs, message, longest, copies, (), rows)


def pack_round_draws(guesses: list[Guess], vocab_size: int) -> Draws:
    """Logits are edited only in each sequence's first row that counts: later edits depend on what is kept."""
    generations: list[Generation] = []
    positions: list[int] = []
    for guess in guesses:
        generation, start, end, _ = guess.chunk
        generation.drawn_at = guess.row
        positions += range(start + 1, end + len(guess.drafts) + 1)
        generations += [generation] * (len(positions) - len(generations))
    return pack_rows(generations, positions, [guess.generation for guess in guesses], vocab_size)


def pack_sequential_passes(guesses: list[Guess], arena: Arena, shapes: Shapes) -> list[DraftPass]:
    """Replaces the drafts by their places. The longest go first, so that a sequence has the same row in every pass."""
    guesses, passes, place = sorted(guesses, key=lambda guess: -len(guess.drafts)), [], shapes.most_draws
    tokens = tokens_of([guess.chunk._replace(start=guess.chunk.end - 1) for guess in guesses])
    for depth in range(len(guesses[0].drafts)):
        guesses = [guess for guess in guesses if len(guess.drafts) > depth]
        # The row whose token is at position p + 1 has position p.
        chunks = [
            each.chunk._replace(start=each.chunk.end + depth - 2, end=each.chunk.end + depth - 1) for each in guesses
        ]
        shape, graphed = shapes.choose(len(chunks), len(chunks), 0)
        message, longest = pack_message(chunks, [], tokens[: len(chunks)], shape, arena)
        generations = [guess.generation for guess in guesses]
        policies = pack_policies(generations, [guess.chunk.end + depth for guess in guesses])
        sources = None if depth else np.array([generation.drawn_at for generation in generations])
        passes.append(DraftPass(shape, graphed, message, longest, policies, len(chunks), sources))
        tokens = array("i", range(~place, ~(place + len(chunks)), -1))
        for guess, token in zip(guesses, tokens, strict=True):
            guess.drafts[depth] = token
        place += len(chunks)
    return passes


def pack_block_pass(guesses: list[Guess], mask_token: int, arena: Arena, shapes: Shapes) -> list[DraftPass]:
    """Replaces the drafts by their places. A block is the newest token, and a mask token for each draft."""
    chunks, tokens = [], array("i")
    for guess in guesses:
        if count := len(guess.drafts):
            newest = guess.chunk._replace(start=guess.chunk.end - 1)
            tokens += tokens_of([newest])
            guess.drafts = [~(shapes.most_draws + len(tokens) + index) for index in range(count)]
            tokens.extend([mask_token] * count)
            chunks.append(newest._replace(end=newest.end + count))
    rows = [(chunk.sequence, position) for chunk in chunks for position in range(chunk.start, chunk.end)]
    policies, shape = pack_policies(*zip(*rows, strict=True)), shapes.verifying(len(rows), len(chunks))
    message, longest = pack_message([], chunks, tokens, shape, arena)
    return [DraftPass(shape, shapes.graphs, message, longest, policies, len(chunks))]


def with_following(step: Step, chunks: Sequence[Chunk[Generation]], guesses: Sequence[Guess], groups: int) -> Step:
    """Adds the token after each row: the sequence's own, or else the one that is drawn from that row."""
    tokens, draws = array("i"), 0
    for guess in guesses:
        tokens += guess.generation.tokens[guess.chunk.start + 1 : guess.chunk.end]
        tokens.extend(range(~guess.row, ~(guess.row + len(guess.drafts) + 1), -1))
    for generation, start, end, drawing in () if guesses else (each for part in split_chunks(chunks) for each in part):
        tokens += generation.tokens[start + 1 : end]
        tokens.append(~draws if drawing else generation.tokens[min(end, len(generation.tokens) - 1)])
        draws += len(drawing)
    return replace(step, following=with_tokens(step.message, groups, step.shape.sequences, tokens))
