"""Named workloads that go through a whole engine as users' traffic does: ragged, sampled, cached and concurrent."""

import asyncio
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from mirgemm import LLM, AsyncLLM, SamplingParams
from mirgemm.profiling.results import Figure
from mirgemm.profiling.whole_model.driver import FEW_TOKENS, MANY_TOKENS

_SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9}
_CALLERS, _CALLER_PROMPT, _CALLER_ANSWER = 256, 64, 256
_RATE, _SHARE = "tokens a second", "of one batch"


class Traffic:
    """`shrink` divides every count and length, to try the workloads out on a CPU."""

    def __init__(self, llm: Any, vocab_size: int, shrink: int = 1) -> None:
        """`llm` is an `AsyncLLM` for the workload "tasks", and an `LLM` for the others."""
        self._llm: LLM = llm
        self._async_llm: AsyncLLM = llm
        self._vocabulary, self._shrink, self._random = range(vocab_size), shrink, random.Random(0)

    def measure(self, name: str) -> Figure:
        workloads: dict[str, tuple[Callable[[], float], str]] = {
            "b1": (lambda: self._decode(1, 512), _RATE),
            "b8": (lambda: self._decode(8, 512), _RATE),
            "b64": (lambda: self._decode(64, 512), _RATE),
            "b256": (lambda: self._decode(256, 256), _RATE),
            "b64_sampled": (lambda: self._decode(64, 512, **_SAMPLED), _RATE),
            "b8_16k": (lambda: self._decode(8, 16000), _RATE),
            "prefill_32k": (lambda: self._prefill(32000), _RATE),
            "first_ms": (lambda: self._first_token(0), "ms"),
            "first_ms_cached_16k": (lambda: self._first_token(16000), "ms"),
            "chat": (self._chat, _RATE),
            "documents": (self._documents, _RATE),
            "1k_1k": (lambda: self._queued(960, 1000, 1000), _RATE),
            "2k_128": (lambda: self._queued(448, 2048, 128), _RATE),
            "threads": (self._threads, _SHARE),
            "tasks": (lambda: asyncio.run(self._tasks()), _SHARE),
        }
        work, unit = workloads[name]
        return Figure(name, work(), unit)

    def _decode(self, batch: int, length: int, **policy: Any) -> float:
        """The time for many new tokens less that for few, with the prompts in the prefix cache for both."""
        prompts = self._prompts(batch, length)
        self._seconds(prompts, [FEW_TOKENS] * len(prompts), **policy)
        many, few = (
            min(self._seconds(prompts, [new] * len(prompts), **policy) for _ in range(2))
            for new in (MANY_TOKENS, FEW_TOKENS)
        )
        if many <= few:
            raise ValueError("its prefill varies by more than its decode takes")
        return len(prompts) * (MANY_TOKENS - FEW_TOKENS) / (many - few)

    def _prefill(self, length: int) -> float:
        return self._size(length) / min(self._seconds(self._prompts(1, length), [1]) for _ in range(2))

    def _first_token(self, cached: int) -> float:
        """The median for 100 new tokens behind a prefix."""
        prefix = self._prompts(1, cached)[0] if cached else []
        return 1e3 * sorted(self._seconds([prefix + self._prompts(1, 100)[0]], [1]) for _ in range(8))[3]

    def _chat(self) -> float:
        """1,000 requests at once, with lengths like those of logged conversations."""
        draw, requests = random.Random(1).lognormvariate, range(self._size(1000))
        prompts = [self._prompts(1, min(4 + int(draw(5.0, 1.0)), 2048))[0] for _ in requests]
        new = [self._size(min(4 + int(draw(5.0, 0.8)), 768)) for _ in requests]
        dwindling = self._prompts(300, 40)  # meets each batch size once
        self._seconds(dwindling, [1 + index // 4 for index in range(len(dwindling))], **_SAMPLED)
        return sum(new) / self._seconds(prompts, new, **_SAMPLED)

    def _documents(self) -> float:
        """96 requests of 4,000 tokens in and about 200 out."""
        prompts = self._prompts(96, 4000)
        new = [self._size(100 + 2 * index) for index in random.Random(2).sample(range(96), len(prompts))]
        return sum(new) / self._seconds(prompts, new)

    def _queued(self, count: int, length: int, new: int) -> float:
        prompts = self._prompts(count, length)
        return len(prompts) * self._size(new) / self._seconds(prompts, [self._size(new)] * len(prompts))

    def _threads(self) -> float:
        """One request from each of many threads, against the same requests in one call. Each way's best of two."""
        params = _policy(self._size(_CALLER_ANSWER))
        together, apart = [], []
        with ThreadPoolExecutor(self._size(_CALLERS)) as pool:
            for _ in range(2):
                prompts, others = (self._prompts(_CALLERS, _CALLER_PROMPT) for _ in range(2))
                together.append(self._seconds(prompts, [self._size(_CALLER_ANSWER)] * len(prompts)))
                began = perf_counter()
                list(pool.map(lambda prompt: self._llm.generate(prompt, params), others))
                apart.append(perf_counter() - began)
        return min(together) / min(apart)

    async def _tasks(self) -> float:
        """The same with a stream for each of many tasks."""
        params = _policy(self._size(_CALLER_ANSWER))

        async def read(prompt: list[int]) -> None:
            async for _ in self._async_llm.stream(prompt, params):
                pass

        together, apart = [], []
        for _ in range(2):
            prompts, others = (self._prompts(_CALLERS, _CALLER_PROMPT) for _ in range(2))
            began = perf_counter()
            await self._async_llm.generate(prompts, params)
            together.append(perf_counter() - began)
            began = perf_counter()
            await asyncio.gather(*map(read, others))
            apart.append(perf_counter() - began)
        return min(together) / min(apart)

    def _seconds(self, prompts: list[list[int]], new_tokens: Sequence[int], **policy: Any) -> float:
        longest = max(len(prompt) + new for prompt, new in zip(prompts, new_tokens, strict=True))
        if longest > self._llm.max_model_len:  # an answer that is cut short would raise the rate
            raise ValueError(f"it needs {longest} positions, and the engine has {self._llm.max_model_len}")
        began = perf_counter()
        self._llm.generate(prompts, [_policy(new, **policy) for new in new_tokens], use_tqdm=False)
        return perf_counter() - began

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        return [self._random.choices(self._vocabulary, k=self._size(length)) for _ in range(self._size(count))]

    def _size(self, full: int) -> int:
        return -(-full // self._shrink)


def _policy(new_tokens: int, **policy: Any) -> SamplingParams:
    return SamplingParams(**{"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True, **policy})
