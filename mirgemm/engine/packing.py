"""From the scheduler's chunks to the arrays of a step."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mirgemm.engine.generation import Generation
from mirgemm.engine.kernels.policy import POLICY
from mirgemm.engine.pages import Arena
from mirgemm.engine.scheduler import Chunk
from mirgemm.engine.shapes import Shapes
from mirgemm.engine.step import Draws, Readout, Shape, Step


class Recipients(NamedTuple):
    """Whom the parts of a step's outputs are for. The worker never sees this."""

    draws: list[Generation]
    readouts: list[Generation]
    ending: list[Generation]  # those that ask for no new token, and whose prompts end in the step


def pack_step(
    chunks: list[Chunk[Generation]], arena: Arena, shapes: Shapes, unsettled: Collection[Generation] = ()
) -> tuple[Step, Recipients]:
    """`unsettled` are the sequences of the step in flight, if that is a round."""
    decoding, others = split_chunks(chunks)
    recipients = Recipients([chunk.sequence for chunk in decoding], [], [])
    draw_rows, readouts, row = list(range(len(decoding))), [], len(decoding)
    for generation, start, end, draws in others:
        if generation.observed < min(end, generation.to_observe):
            readouts.append(_readout(generation, row - start, min(end, generation.to_observe)))
            recipients.readouts.append(generation)
        row += end - start
        draw_rows += [row - 1] * len(draws)
        recipients.draws.extend(draws)
        if end == generation.final_length:
            recipients.ending.extend([generation, *generation.forks])

    shape, graphed = shapes.choose(row, len(decoding), len(others))
    message, longest = pack_message(decoding, others, tokens_of(decoding + others), shape, arena, unsettled)
    copies, arena.copies = arena.copies, []
    step = Step(shape, graphed, message, longest, copies, readouts, np.array(draw_rows, np.int32), bool(unsettled))
    return step, recipients


def split_chunks(chunks: Sequence[Chunk[Generation]]) -> tuple[list[Chunk[Generation]], list[Chunk[Generation]]]:
    """Those that decode, whose rows come first, and the others."""
    decoding = [chunk for chunk in chunks if chunk.end - chunk.start == 1 == len(chunk.draws)]
    return decoding, [chunk for chunk in chunks if not chunk.end - chunk.start == 1 == len(chunk.draws)]


def _readout(generation: Generation, row_of_position_0: int, end: int) -> Readout:
    start, generation.observed, out = generation.observed, end, generation.request.prompt_logits
    following = np.array(generation.tokens[start + 1 : end + 1], np.int32)
    rows = slice(row_of_position_0 + start, row_of_position_0 + end)
    return Readout(rows, following, generation.params.prompt_logprobs or 0, None if out is None else out[start:end])


def tokens_of(chunks: list[Chunk[Generation]]) -> "array[int]":
    tokens = array("i")
    for generation, start, end, _ in chunks:
        if start == len(generation.tokens):
            tokens.append(~generation.drawn_at)
        else:
            tokens += generation.tokens[start:end]
    return tokens


def pack_message(
    decoding: list[Chunk[Generation]],
    others: list[Chunk[Generation]],
    tokens: "array[int]",
    shape: Shape,
    arena: Arena,
    unsettled: Collection[Generation],
) -> tuple[np.ndarray, int]:
    """`Step.message` and `Step.longest`."""
    chunks, spare_rows = decoding + others, shape.rows - len(tokens)
    tokens = tokens + array("i", [0]) * spare_rows
    gap, tail = [0] * (shape.decodes - len(decoding)), [0] * (shape.sequences - shape.decodes - len(others))

    def padded(values: list[int]) -> list[int]:
        return values[: len(decoding)] + gap + values[len(decoding) :] + tail

    counts = [1] * shape.rows if shape.is_decode else padded([chunk.end - chunk.start for chunk in chunks])
    if not shape.is_decode:
        counts[-1] += spare_rows
    firsts, sizes, pages = [], [], []
    for group, pool in enumerate(arena.pools):
        tables = [chunk.sequence.tables[group] for chunk in chunks]
        own = [table.pages[:1] + table.pages[-1:] if pool.is_state else table.pages for table in tables]
        firsts += padded([table.first for table in tables])
        sizes += padded(list(map(len, own)))
        pages += own

    message = array("i", accumulate(counts, initial=0))
    message.extend(padded([chunk.end for chunk in chunks]) + firsts)
    message.extend(accumulate(sizes, initial=len(message) + len(sizes) + 1 + len(tokens)))
    message += tokens
    message.frombytes(b"".join(pages))
    if unsettled:
        message.extend(padded([each.drawn_at + 1 if each in unsettled else 0 for each, *_ in chunks]))
    return np.frombuffer(message, np.int32), max(max(counts), max(sizes))


def pack_draws(generations: Sequence[Generation], vocab_size: int) -> Draws:
    """Their earlier tokens must have been committed."""
    for index, generation in enumerate(generations):
        generation.drawn_at = index
    return pack_rows(generations, [len(each.tokens) for each in generations], generations, vocab_size, {})


def pack_policies(rows: Sequence[Generation], positions: Sequence[int] | int = 0) -> np.ndarray:
    policies = np.frombuffer(bytearray().join([each.policy for each in rows]), POLICY)
    policies["position"] = positions
    return policies


def pack_rows(
    rows: Sequence[Generation],
    positions: Sequence[int],
    generations: Sequence[Generation],
    vocab_size: int,
    drafts: Mapping[Generation, int],
) -> Draws:
    """A draw for each of `rows`. The logits of each of `generations` are edited in its row `drawn_at`.

    So are the rows of its `drafts`, which follow, as if those were kept.
    """
    policies, score_counts = pack_policies(rows, positions), None
    if any(each.scores for each in generations):
        counts = [1 + min(each.params.logprobs or 0, vocab_size) if each.scores else 0 for each in rows]
        score_counts = np.array(counts, np.int32)
    if not (edited := [each for each in generations if each.edits_logits and not each.finished]):
        return Draws(policies, score_counts)
    processors = [
        (each.drawn_at, partial(processor, each.tokens[each.prompt_length :].tolist()))
        for each in edited
        for processor in each.params.logits_processors
    ]
    depths = [(each, depth) for each in edited for depth in range(1 + drafts.get(each, 0))]
    return Draws(policies, score_counts, processors, _biases(depths), _masks(edited), _penalties(depths))


def _biases(depths: list[tuple[Generation, int]]) -> tuple[np.ndarray, ...]:
    biases = [each.bias(depth) for each, depth in depths]
    pairs = np.frombuffer(b"".join(biases), np.int32).reshape(-1, 2)
    rows = np.repeat([each.drawn_at + depth for each, depth in depths], [len(bias) // 8 for bias in biases])
    return (np.column_stack([rows, pairs]).astype(np.int32),) if len(pairs) else ()


def _masks(generations: list[Generation]) -> tuple[np.ndarray, ...]:
    active = {each.drawn_at: each.constraint for each in generations if each.constraint and each.constraint.active}
    constraints = list(active.values())
    return (np.array(list(active), np.int32), constraints[0].masks(constraints)) if active else ()


def _penalties(depths: list[tuple[Generation, int]]) -> tuple[np.ndarray, ...]:
    spans, penalties, histories, start, end = [], [], [], 0, 0
    for generation, depth in depths:
        if history := generation.history:
            if not depth:  # a sequence's rows share its history
                start, end = end, end + len(history.tokens)
                histories.append(history)
            params = generation.params
            spans.append((generation.drawn_at + depth, start, end, depth))
            penalties.append((params.repetition_penalty, params.presence_penalty, params.frequency_penalty))
    if not spans:
        return ()
    seen = bytearray().join([each.tokens for each in histories] + [each.counts for each in histories])
    return np.array(spans, np.int32), np.array(penalties, np.float32), np.frombuffer(seen, np.int32).reshape(2, end)
