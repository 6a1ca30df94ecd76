"""A request inside the engine: its policy, and the results as they arrive."""

import secrets
from array import array
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from torch import Tensor

from mirgemm.completion import FinishReason
from mirgemm.engine.sequence import TokenSequence
from mirgemm.sampling_params import SamplingParams
from mirgemm.text.answer import Answer
from mirgemm.text.grammar import Grammar


@dataclass
class Scores:
    """Logprobs: one of a given token, and those of the `top_count` likeliest, for each position."""

    top_count: int
    chosen: list[float] = field(default_factory=list)
    top: list[dict[int, float]] = field(default_factory=list)


class History:
    """The distinct tokens of a sequence, each with how often it was generated: 0 if it is only in the prompt."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self.tokens = array("i", set(prompt))
        self.counts = array("i", [0]) * len(self.tokens)
        self._places = {token: place for place, token in enumerate(self.tokens)}

    def add(self, token: int) -> None:
        place = self._places.setdefault(token, len(self.tokens))
        if place == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[place] += 1


class Request(TokenSequence):
    """Once `finished` is set, the engine no longer changes the results, and one of `finish_reason` and `error` is set
    unless the request was cancelled."""

    def __init__(
        self,
        prompt: Iterable[int],
        new_tokens: int,
        params: SamplingParams,
        stop_tokens: Set[int] = frozenset(),
        answer: Answer | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        super().__init__(prompt, new_tokens)
        self.params, self.stop_tokens, self.answer, self.grammar = params, stop_tokens, answer, grammar
        self.seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.policy = b""  # the sampler's packed form of `params`
        self.sampled_row = 0  # where the sampler left its newest token on the device

        self.history: History | None = None
        if (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) != (1, 0, 0):
            self.history = History(self.tokens if params.repetition_penalty != 1 else ())
        self.edits_logits = bool(self.history or grammar or params.logits_processors)

        self.scores = None if params.logprobs is None else Scores(params.logprobs)
        self.prompt_scores = None if params.prompt_logprobs is None else Scores(params.prompt_logprobs)
        self.prompt_logits: Tensor | None = None  # set by a caller that wants them filled in
        self.observed = 0  # positions of the prompt whose logits have been computed for one of these two
        if self.prompt_scores:
            self.reusable = 0

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()

    @property
    def positions_to_observe(self) -> int:
        if self.prompt_logits is not None:
            return self.prompt_length
        return self.prompt_length - 1 if self.prompt_scores else 0

    def keep_prompt_logits(self, out: Tensor) -> None:
        self.prompt_logits, self.reusable = out, 0

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            return self.finish("stop")
        if self.history:
            self.history.add(token)
        if self.grammar and self.is_answering:
            self.grammar.accept(token)
        if (self.answer and self.answer.add(token)) or (self.grammar and self.grammar.complete):
            self.finish("stop")
        elif len(self.tokens) == self.final_length:
            self.finish("length")

    @property
    def is_answering(self) -> bool:
        """Whether the next token belongs to the answer: a grammar leaves reasoning free."""
        return self.answer is None or self.answer.is_answering

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = "stop" if self.answer and self.answer.close() else reason
        self.finished = True

    def fail(self, error: Exception) -> None:
        if not self.finished:
            self.error, self.finished = error, True

    def restart(self) -> None:
        """Forgets all work that has not arrived yet, for a new scheduler."""
        self.length, self.computed, self.room, self.tables = len(self.tokens), 0, 0, []
        self.observed = len(self.prompt_scores.chosen) if self.prompt_scores else 0
        if self.observed < self.positions_to_observe:
            self.reusable = self.observed
