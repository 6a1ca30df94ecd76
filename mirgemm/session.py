"""Requests that one thread starts as it goes, and waits for together."""

from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any, Self

from mirgemm.answer import Answer, OpenAnswers
from mirgemm.driver import Driver
from mirgemm.engine.request import Update
from mirgemm.frontend import Prompt
from mirgemm.sampling_params import SamplingParams
from mirgemm.text.chat import Chat
from mirgemm.text.messages import Conversation


class Session:
    """From `LLM.session`. However its `with` block ends, its requests end with it, and no others.

    New requests reach the engine together at the next `wait`, so that how they are batched does not depend on timing.
    """

    def __init__(self, llm: Driver) -> None:
        self._llm, self._open = llm, OpenAnswers(llm._engine)
        self._inbox: SimpleQueue[list[Update]] = SimpleQueue()
        self._unsent: list[Answer] = []

    @property
    def unfinished(self) -> int:
        return len(self._open)

    def generate(self, prompt: Prompt, params: SamplingParams | None = None, *, streamed: bool = False) -> Answer:
        """Adds a request. A `streamed` one has deltas after each step, and any other only at its end."""
        return self._add([self._llm._prepare(prompt, params, None, streamed)])[0]

    def chat(
        self, conversation: Conversation, params: SamplingParams | None = None, *, streamed: bool = False, **chat: Any
    ) -> Answer:
        """The same for a conversation, with the arguments of `LLM.chat`."""
        return self._add([self._llm._prepare(conversation, params, Chat(**chat), streamed)])[0]

    def wait(self) -> list[Answer]:
        """Waits until some answers have grown or are done, and returns them. With none unfinished it returns []."""
        if self._unsent:
            unsent, self._unsent = self._unsent, []
            try:
                self._open.submit(unsent, self._inbox.put)
            except BaseException:  # no update may ever come for them, and the next call would wait for ever
                self._open.cancel(unsent)
                raise
        while self._open:
            if changed := self._open.take(self._inbox.get()):
                return changed
        return []

    def close(self) -> None:
        self._unsent = []
        self._open.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()  # in case an interrupt struck just as the block was being left

    def _add(self, answers: Sequence[Answer]) -> Sequence[Answer]:
        self._open.add(answers)
        self._unsent += answers
        return answers
