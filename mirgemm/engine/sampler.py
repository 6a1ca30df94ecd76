"""From logits to tokens and logprobs, each row by its own request's policy. Nothing here waits for the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mirgemm.engine.kernels.draw import NO_TOKEN, draw
from mirgemm.engine.kernels.edits import mask, penalize
from mirgemm.engine.kernels.filters import cutoffs
from mirgemm.engine.kernels.policy import POLICY, needs_cutoff, pack_policy
from mirgemm.engine.kernels.score import score
from mirgemm.engine.request import Request, Scores
from mirgemm.engine.transfer import Link
from mirgemm.text.grammar import token_masks


@dataclass(frozen=True)
class Scoring:
    """Logprobs on their way to the host. Each row's go to a request's list, or nowhere."""

    destinations: Sequence[tuple[Request, Scores | None]]
    logprobs: Tensor  # [rows, 1 + n]: the chosen token's, then the n best
    tokens: Tensor  # [rows, 1 + n]

    def deliver(self) -> None:
        rows = zip(self.destinations, self.logprobs.tolist(), self.tokens.tolist(), strict=True)
        for (request, scores), logprobs, tokens in rows:
            if scores and not request.finished:
                best = slice(1, 1 + scores.top_count)
                scores.chosen.append(logprobs[0])
                scores.top.append(dict(zip(tokens[best], logprobs[best], strict=True)))


@dataclass(frozen=True)
class Drawing:
    """Tokens on their way to the host."""

    requests: Sequence[Request]
    tokens: Tensor
    scoring: Scoring | None

    def deliver(self) -> None:
        if self.scoring:
            self.scoring.deliver()
        for request, token in zip(self.requests, self.tokens.tolist(), strict=True):
            if request.finished:
                continue
            try:
                if token == NO_TOKEN:
                    raise ValueError("No token can be sampled: every logit is -inf or NaN.")
                request.accept(token)
            except ValueError as error:
                request.fail(error)


class Sampler:
    def __init__(self, most_rows: int, link: Link) -> None:
        self._link = link
        # The next step reads its tokens here, before the host has seen them.
        self.sampled = torch.zeros(most_rows, dtype=torch.int32, device=link.device)

    def sample(self, logits: Tensor, requests: Sequence[Request]) -> Drawing:
        """Draws a token for each row, and may overwrite `logits`. The requests' earlier tokens must have arrived."""
        edited = [(row, request) for row, request in enumerate(requests) if request.edits_logits]
        raw = logits.clone() if any(request.scores for _, request in edited) else logits
        if edited:
            self._edit(logits, [(row, request) for row, request in edited if not request.finished])

        for row, request in enumerate(requests):
            request.sampled_row = row
            request.policy = request.policy or pack_policy(request.params, request.seed, logits.shape[1])
        table = np.frombuffer(bytearray().join([request.policy for request in requests]), POLICY)
        table["position"] = [len(request.tokens) for request in requests]
        policies = self._link.upload(table.view(np.int32).reshape(len(requests), -1))
        tokens = self._link.mailbox(len(requests), dtype=torch.int32)
        draw(logits, policies, cutoffs(logits, policies) if needs_cutoff(table) else None, self.sampled, tokens)

        if not any(request.scores for request in requests):
            return Drawing(requests, tokens, None)
        return Drawing(requests, tokens, self._score(raw, self.sampled, [(each, each.scores) for each in requests]))

    def score_prompt(self, logits: Tensor, request: Request, start: int) -> Scoring:
        """Scores the prompt's tokens that follow the positions from `start` on."""
        following = np.array(request.tokens[start + 1 : start + 1 + len(logits)], np.int32)
        return self._score(logits, self._link.upload(following), [(request, request.prompt_scores)] * len(logits))

    def _score(self, logits: Tensor, chosen: Tensor, destinations: list[tuple[Request, Scores | None]]) -> Scoring:
        vocab_size = logits.shape[1]
        counts = [1 + min(scores.top_count, vocab_size) if scores else 0 for _, scores in destinations]
        logprobs = self._link.mailbox(len(counts), max(counts), dtype=torch.float32)
        tokens = self._link.mailbox(len(counts), max(counts), dtype=torch.int32)
        score(logits, chosen, self._link.upload(np.array(counts, np.int32)), logprobs, tokens)
        return Scoring(destinations, logprobs, tokens)

    def _edit(self, logits: Tensor, edited: list[tuple[int, Request]]) -> None:
        for row, request in edited:
            try:
                _process(logits[row], request)
            except Exception as error:
                request.fail(error)

        upload = self._link.upload
        if grammars := {row: each.grammar for row, each in edited if each.grammar and each.is_answering}:
            rows = upload(np.array(list(grammars), np.int32))
            mask(logits, rows, upload(token_masks(list(grammars.values()))))

        if penalized := [(row, each.params, each.history) for row, each in edited if each.history]:
            ends = np.cumsum([len(history.tokens) for _, _, history in penalized])
            spans = [(row, end - len(seen.tokens), end) for (row, _, seen), end in zip(penalized, ends, strict=True)]
            penalties = [(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for _, p, _ in penalized]
            seen = [history.tokens for _, _, history in penalized] + [history.counts for _, _, history in penalized]
            if ends[-1]:
                histories = upload(np.frombuffer(bytearray().join(seen), np.int32).reshape(2, -1))
                penalize(logits, upload(np.array(spans, np.int32)), upload(np.array(penalties, np.float32)), histories)


def _process(row: Tensor, request: Request) -> None:
    for processor in request.params.logits_processors:
        result = processor(request.generated, row)
        if not isinstance(result, Tensor) or result.shape != row.shape:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"A logits processor must return a tensor of shape {list(row.shape)}, not {found}.")
        if result is not row:
            row.copy_(result)
