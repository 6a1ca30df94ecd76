"""Many callers at once get the bits of one calm batch, whatever happens to the callers beside them."""

import asyncio
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import torch
from engine_support import edit_json, has_all_pages

from mirgemm import LLM, AsyncLLM, SamplingParams

CALLERS = 64
POLICIES = {}, {"top_p": 0.8}, {"repetition_penalty": 1.2}, {"stop": list("aeiou")}, {"n": 2}, {"prompt_logprobs": 1}
PROMPTS = [[caller % 3 + 5] * (caller % 24) + [caller + 9] for caller in range(CALLERS)]
ENDLESS = SamplingParams(max_tokens=60, ignore_eos=True)
FAILING = replace(ENDLESS, logits_processors=[lambda generated, logits: logits * (1 / (2 - len(generated)))])


@pytest.fixture
def crowd(talker, device):
    """The options, the policies, and their results in one calm batch."""
    edit_json(talker / "config.json", sliding_window=None)
    params = [
        SamplingParams(max_tokens=20 if device == "cpu" else 36, seed=caller, logprobs=1, **POLICIES[caller % 6])
        for caller in range(CALLERS)
    ]
    options = {"device": device, "deterministic": True, "max_model_len": 64}
    with LLM(talker, kv_cache_tokens=8192, **options) as llm:
        return options | {"kv_cache_tokens": 768}, params, llm.generate(PROMPTS, params, use_tqdm=False)


@contextmanager
def repeating(action):
    """On another thread, whose errors are raised at the end."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
    future.result()


def use_torch(device):
    torch.randn(100, device=device)
    if device == "cuda":
        torch.cuda.synchronize()
    time.sleep(0.0005)


def test_threads_beside_signals_dropped_streams_and_failures(talker, device, crowd):
    options, params, expected = crowd
    llm, pauses, armed, interrupts = LLM(talker, **options), random.Random(0), False, 0

    def misbehave():
        next(llm.stream([7], ENDLESS), None)
        with pytest.raises(ZeroDivisionError):
            llm.generate([8], FAILING)

    def send_signal():
        time.sleep(pauses.choice([0.0002, 0.002, 0.05]))
        os.kill(os.getpid(), signal.SIGINT)

    def interrupt(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with repeating(lambda: use_torch(device)), repeating(misbehave), ThreadPoolExecutor(CALLERS) as pool:
            calls = [pool.submit(llm.generate, *each) for each in zip(PROMPTS, params, strict=True)]
            with repeating(send_signal):
                while interrupts < 10 or not all(call.done() for call in calls):
                    try:
                        armed = True
                        llm.generate([[9] * 20, [10]], ENDLESS, use_tqdm=False)
                        armed = False
                    except KeyboardInterrupt:
                        interrupts += 1
    finally:
        signal.signal(signal.SIGINT, before)
    assert [call.result()[0] for call in calls] == expected
    assert llm.stats.preemptions > 0 and has_all_pages(llm)


def test_async_streams_beside_cancellations_and_failures(talker, device, crowd):
    options, params, expected = crowd
    llm = AsyncLLM(talker, **options)

    async def read(prompt, policy):
        deltas = [delta async for delta in llm.stream(prompt, policy)]
        samples = [[delta for delta in deltas if delta.index == index] for index in range(policy.n)]
        return [
            ("".join(d.text for d in own), [p for d in own for p in zip(d.token_ids, d.logprobs, strict=True)])
            for own in samples
        ]

    async def misbehave():
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(llm.generate([[9] * 20, [10]], ENDLESS), 0.01)
            async for _ in llm.stream([7], ENDLESS):
                break
            with pytest.raises(ZeroDivisionError):
                await read([8], FAILING)

    async def main():
        others = [asyncio.create_task(misbehave()) for _ in range(3)]
        results = await asyncio.gather(*map(read, PROMPTS, params))
        assert all(task.cancel() for task in others)
        return results

    with repeating(lambda: use_torch(device)):
        results = asyncio.run(main())
    assert results == [
        [(each.text, list(zip(each.token_ids, each.logprobs, strict=True))) for each in result.outputs]
        for result in expected
    ]
    assert llm.stats.preemptions > 0 and has_all_pages(llm)
