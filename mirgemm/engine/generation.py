"""One sample of a request, inside the engine: its policy, and its results until they are sent."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b
from typing import Literal

import numpy as np

from mirgemm.engine.kernels.policy import pack_policy
from mirgemm.engine.request import Receiver, Request, Scores, Update
from mirgemm.engine.sequence import TokenSequence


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


class Generation(TokenSequence):
    def __init__(self, request: Request, sample: int, receiver: Receiver, vocab_size: int) -> None:
        super().__init__(request.prompt, request.new_tokens, request.shared_prefix)
        self.request, self.sample, self.receiver = request, sample, receiver
        params = self.params = request.params
        self.policy = pack_policy(params, _seed_of(request.seed, sample), vocab_size)
        self.constraint = request.constraints[sample] if request.constraints else None
        may_stop = request.stop_tokens or params.stop or self.constraint or params.max_tokens is None
        self.least_length += params.min_tokens if may_stop else request.new_tokens
        self.drawn_at = 0  # the index of its newest token among the step's draws
        self.finish_reason: Literal["stop", "length"] | None = None
        self._sent = self.prompt_length

        self.history: History | None = None
        if (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) != (1, 0, 0):
            self.history = History(self.tokens if params.repetition_penalty != 1 else ())
        bias = dict(params.logit_bias or {})
        unstoppable = {token: -np.inf for token in request.stop_tokens if params.min_tokens and token < vocab_size}
        self._bias, self._early_bias = _packed(bias), _packed(bias | unstoppable)
        self.edits_on_host = bool(self.constraint or params.logits_processors)  # for which it must see every token
        self.edits_logits = bool(self.edits_on_host or self.history or self._early_bias)

        self.scores = None if params.logprobs is None else Scores([], [])
        self.prompt_scores = None if params.prompt_logprobs is None or sample else Scores([], [])
        # Positions of the prompt whose logits have been read out, or are not wanted.
        self.observed = max(min(params.prompt_logprobs_start, self.prompt_length) - 1, 0)
        self.to_observe = self.prompt_length - 1 if self.prompt_scores else 0
        if request.prompt_logits is not None:
            self.to_observe = self.prompt_length
        if self.to_observe:
            self.reusable = self.observed

    def bias(self, drafts: int) -> bytes:
        """For the token after so many drafts: pairs of an int32 token and a float32 bias."""
        is_early = len(self.tokens) + drafts - self.prompt_length < self.params.min_tokens
        return self._early_bias if is_early else self._bias

    def sits_out(self) -> bool:
        """A slow grammar needs the token that is in flight, and then time for its mask."""
        if not (self.constraint and self.constraint.is_slow):
            return False
        return len(self.tokens) < self.length or not self.constraint.prepare()

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        if self.history:
            self.history.add(token)
        if (self.constraint and self.constraint.accept(token)) or token in self.request.stop_tokens:
            self.finish("stop")
        elif len(self.tokens) == self.final_length:
            self.finish("length")

    def finish(self, reason: Literal["stop", "length"]) -> None:
        self.finish_reason, self.finished = reason, True

    def update(self) -> Update:
        """Hands over what has not been sent."""
        tokens, scores, prompt_scores = self.tokens[self._sent :].tolist(), self.scores, self.prompt_scores
        self._sent, self.scores, self.prompt_scores = len(self.tokens), scores and Scores([], []), None
        return Update(self.request, self.sample, tokens, scores, self.finish_reason, self.cached or 0, prompt_scores)


def _seed_of(seed: int, sample: int) -> int:
    """A digest, not a sum, so that requests with neighbouring seeds share no sample."""
    return int.from_bytes(blake2b(f"{seed} {sample}".encode(), digest_size=8).digest()) if sample else seed


def _packed(bias: dict[int, float]) -> bytes:
    return np.array(list(bias.items()), "i4, f4").tobytes() if bias else b""
