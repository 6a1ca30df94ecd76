"""The caller's side of a request: the engine's updates, made into deltas and a completion."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from mirgemm.completion import Completion, Delta, FinishReason
from mirgemm.engine.request import Receiver, Request, Scores, Update
from mirgemm.engine.thread import Engine
from mirgemm.text.reply import Piece, Reply


class _Sample:
    def __init__(self, request: Request, index: int, reply: Reply | None) -> None:
        self._request, self._index, self._reply = request, index, reply
        self._token_ids: list[int] = []
        self._scores = None if request.params.logprobs is None else Scores([], [])
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None
        self.unread: list[Piece] = []
        self.tokens_read: int | None = None  # None until the first delta

    def take(self, update: Update) -> None:
        tokens, reason, reply = update.token_ids, update.finish_reason, self._reply
        self._token_ids += tokens
        if self._scores and update.scores:
            self._scores.chosen.extend(update.scores.chosen)
            self._scores.top.extend(update.scores.top)
        if reason == "stop" and tokens[-1] in self._request.stop_tokens:
            *tokens, last = tokens
            self._stop_reason = last if last in self._request.params.stop_token_ids else None
        self.finish_reason = reason
        self.unread.append(reply.add(tokens) if reply else Piece())
        if reply and (reason or reply.stop_string is not None):
            self._finish_text(reply)

    def _finish_text(self, reply: Reply) -> None:
        self.unread.append(reply.finish())
        if reply.stop_string is not None:  # the engine may have gone on for a few tokens
            self.finish_reason, self._stop_reason = "stop", reply.stop_string
            for values in self._token_ids, *(self._scores or ()):
                del values[reply.token_count :]
        if self._stop_reason is not None and not reply.is_valid():  # under a grammar, "stop" means valid
            self.finish_reason = "length"
        if reply.tool_calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"

    def delta(self, about_prompt: dict[str, Any]) -> Delta:
        pieces, first = self.unread, self.tokens_read or 0
        self.unread, self.tokens_read = [], len(self._token_ids)
        return Delta(
            text="".join([piece.text for piece in pieces]),
            reasoning="".join([piece.reasoning for piece in pieces]),
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
            num_reasoning_tokens=sum([piece.reasoning_tokens for piece in pieces]),
            **self._fields(first),
            **about_prompt,
        )

    def completion(self, about_prompt: dict[str, Any]) -> Completion:
        reply = self._reply
        names = "text", "reasoning", "tool_calls", "num_reasoning_tokens"
        said = {name: getattr(reply, name) for name in names} if reply else {}
        return Completion(**{"text": "", **said, **self._fields(0), **about_prompt})

    def _fields(self, first_token: int) -> dict[str, Any]:
        scores = self._scores
        return {
            "index": self._index,
            "token_ids": self._token_ids[first_token:],
            "logprobs": scores.chosen[first_token:] if scores else None,
            "top_logprobs": scores.top[first_token:] if scores else None,
            "finish_reason": self.finish_reason,
            "stop_reason": self._stop_reason,
        }


class Answer:
    """One request's results so far. Only its caller's thread uses it."""

    def __init__(self, request: Request, prompt: str | None = None, replies: Sequence[Reply] = ()) -> None:
        """`replies` make the text of each sample, if there is a tokenizer."""
        self.request, self._prompt = request, prompt
        self.error: BaseException | None = None
        self._samples = [_Sample(request, i, replies[i] if replies else None) for i in range(request.params.n)]
        self._unfinished, self._cached_tokens = len(self._samples), 0
        self._prompt_scores: Scores | None = None

    @property
    def done(self) -> bool:
        return self.error is not None or not self._unfinished

    def deltas(self) -> list[Delta]:
        """What has not been read yet, as at most one delta for each sample."""
        news = [sample for sample in self._samples if sample.unread]
        return [sample.delta(self._about_prompt() if sample.tokens_read is None else {}) for sample in news]

    def result(self) -> Completion:
        """Raises the error of a request that failed."""
        if self.error is not None:
            raise self.error
        if not self.done:
            raise RuntimeError("The request has not finished: wait until it is done.")
        about_prompt = {**self._about_prompt(), "prompt": self._prompt}
        first, *others = (sample.completion(about_prompt) for sample in self._samples)
        return replace(first, other_samples=tuple(others)) if others else first

    def _take(self, update: Update) -> bool:
        """Returns whether the sample's text has ended it before the engine did."""
        sample = self._samples[update.sample]
        self.error = update.error
        if update.error is not None or sample.finish_reason:
            return False
        if not update.sample:
            self._cached_tokens, self._prompt_scores = update.cached_tokens, self._prompt_scores or update.prompt_scores
        sample.take(update)
        self._unfinished -= bool(sample.finish_reason)
        return bool(sample.finish_reason) and not update.finish_reason

    def _about_prompt(self) -> dict[str, Any]:
        scores = self._prompt_scores
        unscored = [None] * (len(self.request.prompt) - len(scores.chosen)) if scores else []
        return {
            "prompt_token_ids": list(self.request.prompt),
            "prompt_logprobs": [*unscored, *scores.chosen] if scores else None,
            "prompt_top_logprobs": [*unscored, *scores.top] if scores else None,
            "num_cached_tokens": self._cached_tokens,
        }


class OpenAnswers:
    """The answers that a caller still waits for."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._answers: dict[Request, Answer] = {}

    def __len__(self) -> int:
        return len(self._answers)

    def add(self, answers: Sequence[Answer]) -> None:
        self._answers.update((answer.request, answer) for answer in answers)

    def submit(self, answers: Sequence[Answer], receiver: Receiver) -> None:
        self._engine.submit([answer.request for answer in answers], receiver)

    def take(self, updates: Iterable[Update]) -> list[Answer]:
        """Makes the updates' text, and returns the answers that changed."""
        changed: dict[Answer, None] = {}
        for update in updates:
            if answer := self._answers.get(update.request):
                changed[answer] = None
                try:
                    if answer._take(update):
                        self._engine.cancel([update.request], update.sample)
                except Exception as error:
                    answer.error = error
                    self._engine.cancel([update.request])
                if answer.done:
                    del self._answers[update.request]
        return list(changed)

    def cancel(self, answers: Iterable[Answer] | None = None) -> None:
        """These answers, or all."""
        requests = list(self._answers) if answers is None else [each.request for each in answers if not each.done]
        if requests:
            self._engine.cancel(requests)
        for request in requests:
            if answer := self._answers.pop(request, None):
                answer.error = ValueError("The request was cancelled.")
