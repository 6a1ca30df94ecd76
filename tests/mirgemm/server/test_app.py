"""The application called directly, for what a client cannot bring about from outside."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from server_support import CHAT, COMPLETIONS, HI, chatting

from mirgemm import AsyncLLM

pytest.importorskip("fastapi")
from mirgemm.server.app import make_app
from mirgemm.server.service import Service


@pytest.fixture
def llm(tmp_path):
    llm = AsyncLLM(chatting(tmp_path / "model"), device="cpu", kv_cache_tokens=2048)
    yield llm
    llm.close()


async def call(llm, path, body=None, on_chunk=None):
    """The status, and the chunks of the response."""
    inbox, sent = asyncio.Queue(), []
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        sent.append(message)
        if on_chunk and "body" in message:
            await on_chunk()

    scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "headers": [], "query_string": b""}
    await make_app(Service(llm, "tiny", 8), None)(scope, inbox.get, send)
    return sent[0]["status"], [message["body"].decode() for message in sent[1:] if message["body"]]


def test_a_dead_engine_fails_its_streams_and_health(llm):
    request = {"prompt": "a", "max_tokens": 999, "ignore_eos": True, "logprobs": 0, "stream": True}
    status, chunks = asyncio.run(call(llm, COMPLETIONS, request, on_chunk=llm.aclose))
    assert status == 200 and json.loads(chunks[-1].removeprefix("data: "))["error"]["type"] == "server_error"
    assert asyncio.run(call(llm, "/health"))[0] == asyncio.run(call(llm, COMPLETIONS, request))[0] == 503


def test_no_chunks_pile_up_for_a_client_that_stops_reading(llm):
    async def stall():
        while llm.stats.generated_tokens < 40:
            await asyncio.sleep(0.01)

    request = {"prompt": "a", "max_tokens": 40, "logit_bias": {str(ord("y")): 100}, "stream": True}
    *chunks, done = asyncio.run(call(llm, COMPLETIONS, request, on_chunk=stall))[1]
    assert len(chunks) <= 3 and done == "data: [DONE]\n\n"
    assert "".join(json.loads(chunk.removeprefix("data: "))["choices"][0]["text"] for chunk in chunks) == "y" * 40


def test_a_slow_template_delays_no_other_request(llm, monkeypatch):
    answered, render = threading.Event(), llm._frontend.template.render
    monkeypatch.setattr(llm._frontend.template, "render", lambda *a, **k: answered.wait(60) and render(*a, **k))

    async def both():
        slow = asyncio.create_task(call(llm, CHAT, {"messages": HI, "max_tokens": 1}))
        status, _ = await call(llm, COMPLETIONS, {"prompt": "a", "max_tokens": 1})
        assert status == 200 and not slow.done()
        answered.set()
        assert (await slow)[0] == 200

    asyncio.run(both())


def test_a_failure_is_logged_without_its_message(llm, monkeypatch, caplog):
    monkeypatch.setattr(llm._frontend.template, "render", lambda messages, *_, **__: {}[messages[0]["content"]])
    status, _ = asyncio.run(call(llm, CHAT, {"messages": [{"role": "user", "content": "my secret"}]}))
    assert status == 500 and "KeyError" in caplog.text and "secret" not in caplog.text


def test_an_echo_counts_toward_the_size_of_a_response(llm, monkeypatch):
    monkeypatch.setattr("mirgemm.server.limits.MAX_ENTRIES", 100)
    request = {"prompt": "abcdefgh", "echo": True, "logprobs": 1, "max_tokens": 1}
    assert asyncio.run(call(llm, COMPLETIONS, request))[0] == 200
    status, (body,) = asyncio.run(call(llm, COMPLETIONS, request | {"n": 8}))
    assert status == 400 and "the limit is 100" in body


def test_many_prompts_leave_threads_for_other_requests(llm, monkeypatch):
    answered, prepare = threading.Event(), llm._prepare_stream
    monkeypatch.setattr(
        llm, "_prepare_stream", lambda text, *a: (text == "a" or answered.wait(60)) and prepare(text, *a)
    )

    async def both():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(5))
        many = asyncio.create_task(call(llm, COMPLETIONS, {"prompt": ["b"] * 8, "max_tokens": 1}))
        await asyncio.sleep(0.1)
        status, _ = await call(llm, COMPLETIONS, {"prompt": "a", "max_tokens": 1})
        assert status == 200 and not many.done()
        answered.set()
        assert (await many)[0] == 200

    asyncio.run(both())
