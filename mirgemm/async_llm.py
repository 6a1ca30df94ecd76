"""The same model and engine for asyncio. Nothing here blocks the event loop, apart from loading."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

from mirgemm.answer import Answer, OpenAnswers
from mirgemm.completion import Completion, Delta
from mirgemm.driver import Driver, Params
from mirgemm.engine.request import Update
from mirgemm.engine.thread import Engine
from mirgemm.frontend import Prompt
from mirgemm.progress import Progress
from mirgemm.rollouts import NamedTensors
from mirgemm.sampling_params import SamplingParams
from mirgemm.spellings import also_spelled
from mirgemm.text.chat import Chat
from mirgemm.text.messages import Conversation

Prepared = TypeVar("Prepared")


class AsyncLLM(Driver):
    """Takes the arguments of `LLM`. A cancelled task or a dropped stream ends its own requests, and no others."""

    @also_spelled(sampling_params="params")
    async def generate(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None, *, use_tqdm: bool | None = False
    ) -> list[Completion]:
        return await self._complete(await self._prepared(self._prepare_all, prompts, params, None), use_tqdm)

    @also_spelled(sampling_params="params", messages="conversations")
    async def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        use_tqdm: bool | None = False,
        **chat: Any,
    ) -> list[Completion]:
        options = Chat(tools, chat_template_kwargs, **chat)
        return await self._complete(await self._prepared(self._prepare_all, conversations, params, options), use_tqdm)

    @also_spelled(sampling_params="params")
    async def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        preparing: asyncio.Semaphore | None = None,
        **chat: Any,
    ) -> AsyncGenerator[Delta, None]:
        """The deltas of all samples. Tokens that arrive while the stream is not being read are joined in one.

        `preparing` is held while another thread prepares the prompt.
        """
        options = Chat(tools, chat_template_kwargs, **chat)
        async with preparing or nullcontext():
            answer = await self._prepared(self._prepare_stream, prompt, params, options)
        with self._switchboard.call([answer]) as call:
            while not answer.done or call.changed:
                await call.wait()
                for delta in answer.deltas():
                    yield delta
        if answer.error is not None:
            raise answer.error

    async def tokenize(self, prompt: str | Conversation, *, add_special_tokens: bool = True, **chat: Any) -> list[int]:
        return await asyncio.to_thread(self._frontend.tokenize, prompt, add_special_tokens, Chat(**chat))

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return await asyncio.to_thread(self._frontend.detokenize, token_ids, skip_special_tokens)

    async def update_weights(self, named_tensors: NamedTensors) -> None:
        """Another thread reads the tensors, on the default stream. It finishes even if the task is cancelled."""
        await self._after_earlier_calls(self._rollouts.update_weights, named_tensors)

    async def sleep(self, level: int = 1) -> None:
        await self._after_earlier_calls(self._rollouts.sleep, level)

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        await self._after_earlier_calls(self._rollouts.wake_up, tags)

    async def reset_prefix_cache(self) -> bool:
        await self._after_earlier_calls(self._rollouts.reset_prefix_cache)
        return True

    async def aclose(self) -> None:
        """`close`, which waits for the current step, on another thread."""
        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @cached_property
    def _switchboard(self) -> "_Switchboard":
        return _Switchboard(self._engine)

    @cached_property
    def _arrivals(self) -> set[asyncio.Future[None]]:
        """One for each call that has begun, but whose requests have not reached the engine."""
        return set()

    async def _prepared(self, prepare: Callable[..., Prepared], *arguments: Any) -> Prepared:
        """The caller must submit the requests before its next `await`."""
        self._arrivals.add(arrival := asyncio.get_running_loop().create_future())
        try:
            return await asyncio.to_thread(prepare, *arguments)
        finally:
            self._arrivals.remove(arrival)
            arrival.set_result(None)

    async def _after_earlier_calls(self, work: Callable[..., object], *arguments: Any) -> None:
        if earlier := [each for each in self._arrivals.copy() if each.get_loop() is asyncio.get_running_loop()]:
            await asyncio.wait(earlier)
        await asyncio.to_thread(work, *arguments)

    async def _complete(self, answers: list[Answer], use_tqdm: bool | None) -> list[Completion]:
        results: dict[Answer, Completion] = {}
        with Progress(len(answers), use_tqdm) as progress, self._switchboard.call(answers) as call:
            while len(results) < len(answers):
                results |= {answer: answer.result() for answer in await call.wait() if answer.done}
                progress.show(len(results))
        return [results[answer] for answer in answers]


class _Call:
    """The answers of one task that have changed since it last looked."""

    def __init__(self) -> None:
        self.changed: set[Answer] = set()
        self._news = asyncio.Event()

    def notify(self, answer: Answer) -> None:
        self.changed.add(answer)
        self._news.set()

    async def wait(self) -> set[Answer]:
        await self._news.wait()
        self._news.clear()
        changed, self.changed = self.changed, set()
        return changed


@dataclass(frozen=True)
class _OnLoop:
    """A receiver. Those of one loop are equal, so the engine wakes the loop once a step for all of its streams."""

    loop: asyncio.AbstractEventLoop
    dispatch: Callable[[list[Update]], None]

    def __call__(self, updates: list[Update]) -> None:
        self.loop.call_soon_threadsafe(self.dispatch, updates)


class _Switchboard:
    """Makes text as updates arrive, read or not, so that a stop string always ends its request at once."""

    def __init__(self, engine: Engine) -> None:
        self._open = OpenAnswers(engine)
        self._calls: dict[Answer, _Call] = {}

    @contextmanager
    def call(self, answers: list[Answer]) -> Iterator[_Call]:
        self._calls.update(dict.fromkeys(answers, call := _Call()))
        try:
            self._open.add(answers)
            self._open.submit(answers, _OnLoop(asyncio.get_running_loop(), self._dispatch))
            yield call
        finally:
            self._open.cancel(answers)
            for answer in answers:
                del self._calls[answer]

    def _dispatch(self, updates: list[Update]) -> None:
        for answer in self._open.take(updates):
            self._calls[answer].notify(answer)
