"""What each route does, apart from HTTP."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any

from mirgemm.async_llm import AsyncLLM
from mirgemm.completion import Completion, Delta
from mirgemm.sampling_params import is_integer
from mirgemm.server import requests
from mirgemm.server.admission import Admission
from mirgemm.server.errors import ApiError
from mirgemm.server.fields import Fields
from mirgemm.server.metrics import Metrics
from mirgemm.server.requests import Job, Model
from mirgemm.server.responses import Json, Responder

Body = Mapping[str, Any]
Emit = Callable[[str], Awaitable[None]]  # sends server-sent events

_PREPARED_AT_ONCE = 4  # of one request's prompts: all requests share the threads


class Service:
    """A route's method gives the response's body, or None once it has sent a stream through `emit`.

    Its caller holds one place in `admission` for it.
    """

    def __init__(self, llm: AsyncLLM, name: str, max_queue: int) -> None:
        self.llm, self.name = llm, name
        self.admission, self.metrics = Admission(max_queue), Metrics(llm)
        self.metrics.queue.set_function(lambda: self.admission.held)
        self._model = Model(name, llm.get_default_sampling_params(), llm.get_chat_template())
        self._created = int(time.time())

    def check_health(self) -> None:
        if self.llm.error is not None:
            raise ApiError("The engine has stopped, and the server must be restarted.", status=503)

    def model_card(self, name: str) -> Json:
        requests.check_model(Fields({"model": name}), self._model)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "mirgemm"}
        return card | {"max_model_len": self.llm.max_model_len}

    async def chat(self, body: Body, emit: Emit) -> Json | None:
        return await self._answer(requests.chat_job(body, self._model), emit)

    async def complete(self, body: Body, emit: Emit) -> Json | None:
        return await self._answer(requests.completion_job(body, self._model), emit)

    async def tokenize(self, body: Body, emit: Emit) -> Json:
        fields = Fields(body)
        requests.check_model(fields, self._model)
        if body.get("messages") is None:
            prompt = fields.require("prompt", str)
            arguments = {"add_special_tokens": fields.take("add_special_tokens", bool, True)}
        else:
            prompt, arguments = requests.conversation(fields, self._model)
        fields.finish()
        with self._refusing(list(body)):
            tokens = await self.llm.tokenize(prompt, **arguments)
        return {"count": len(tokens), "max_model_len": self.llm.max_model_len, "tokens": tokens}

    async def detokenize(self, body: Body, emit: Emit) -> Json:
        fields = Fields(body)
        requests.check_model(fields, self._model)
        if not all(map(is_integer, tokens := fields.require("tokens", list))):
            fields.refuse("tokens", "an array of token ids")
        fields.finish()
        with self._refusing(list(body)):
            return {"prompt": await self.llm.detokenize(tokens)}

    async def _answer(self, job: Job, emit: Emit) -> Json | None:
        if job.choices > self.admission.limit:
            raise ApiError(f"n asks for {job.choices} choices, and the queue holds {self.admission.limit}.", "n")
        with self._refusing(job.given):
            sizes = [len(await self.llm.tokenize(each) if isinstance(each, str) else each) for each in job.echoes]
            job = requests.bounded(job, self.llm.max_model_len, sum(sizes))
        responder = Responder(job, self.name, self.llm, uuid.uuid4().hex, int(time.time()))
        deltas, gate = [list[Delta]() for _ in job.prompts], asyncio.Semaphore(_PREPARED_AT_ONCE)

        async def take(prompt: int, delta: Delta) -> None:
            if not job.stream:
                deltas[prompt].append(delta)
            elif events := responder.events(prompt, delta):
                await emit(events)

        with self.admission.places(job.choices - 1), self._refusing(job.given):
            tasks = [asyncio.create_task(self._read(job, prompt, gate, take)) for prompt in range(len(job.prompts))]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        if job.stream:
            await emit(responder.last_events())
            return None
        if job.params.logprobs is None:
            return responder.whole(list(map(_joined, deltas)))
        return await asyncio.to_thread(lambda: responder.whole(list(map(_joined, deltas))))

    async def _read(
        self, job: Job, prompt: int, gate: asyncio.Semaphore, take: Callable[[int, Delta], Awaitable[None]]
    ) -> None:
        began, latest, metrics = time.perf_counter(), dict[int, float](), self.metrics
        resting = began
        stream = self.llm.stream(job.prompts[prompt], job.params, preparing=gate, **(job.chat or {}))
        async with aclosing(stream):
            async for delta in stream:
                now = time.perf_counter()
                if delta.index not in latest:
                    metrics.first_token.observe(now - began)
                elif delta.token_ids:
                    metrics.between_tokens.observe((now - latest[delta.index]) / len(delta.token_ids))
                rests = latest.get(delta.index, began) > resting or len(latest) <= 1  # once for all the samples
                latest[delta.index] = now
                await take(prompt, delta)
                if rests and not delta.finish_reason and (pause := self.admission.pause):
                    await asyncio.sleep(pause)
                    resting = time.perf_counter()

    @contextmanager
    def _refusing(self, given: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.check_health()
            if isinstance(error, ValueError) and not isinstance(error, ApiError):
                raise requests.refusal(error, given) from None
            raise


def _joined(deltas: Sequence[Delta]) -> Completion:
    samples: dict[int, list[Delta]] = {}
    for delta in deltas:
        samples.setdefault(delta.index, []).append(delta)
    first, *others = (_sample(samples[index]) for index in sorted(samples))
    return replace(first, other_samples=tuple(others))


def _sample(deltas: Sequence[Delta]) -> Completion:
    first, last = deltas[0], deltas[-1]
    assert last.finish_reason
    lists = "token_ids", "tool_calls", "logprobs", "top_logprobs"
    joined: Json = {name: [item for delta in deltas for item in getattr(delta, name) or ()] for name in lists}
    return Completion(
        index=first.index,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas) or None,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        num_reasoning_tokens=sum(delta.num_reasoning_tokens for delta in deltas),
        prompt_token_ids=first.prompt_token_ids or [],
        prompt_logprobs=first.prompt_logprobs,
        prompt_top_logprobs=first.prompt_top_logprobs,
        num_cached_tokens=first.num_cached_tokens or 0,
        **joined,
    )
