"""One real server process, and the clients that people use. They share a file so that they share the process."""

import json
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Literal

import pytest
from chat_support import TOOLS
from server_support import CHAT, COMPLETIONS, CONTEXT, HI, KEY, NAME, QUEUE, Server, chatting, events, wait_for

from mirgemm import LLM, SamplingParams

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

ENDLESS = {"prompt": [5], "max_tokens": CONTEXT, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(chatting(tmp_path_factory.mktemp("server") / "model"))
    yield server
    server.stop()


@pytest.fixture(scope="module")
def offline(server):
    with LLM(server.model, deterministic=True, kv_cache_tokens=2048) as llm:
        yield llm


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


class Weather(pydantic.BaseModel):
    """The weather."""

    city: Literal["Oslo", "Lima"]
    sunny: bool


def test_a_chat_is_the_offline_one_streamed_or_not(client, offline):
    request = {"model": NAME, "messages": HI * 3, "n": 2, "seed": 3, "max_tokens": 12, "logprobs": True}
    (want,) = offline.chat(HI * 3, SamplingParams(n=2, seed=3, max_tokens=12, logprobs=2))
    whole = client.chat.completions.create(**request, top_logprobs=2)
    with client.chat.completions.stream(**request, top_logprobs=2, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for got in whole, streamed:
        for choice, sample in zip(got.choices, want.outputs, strict=True):
            assert (choice.message.content, choice.finish_reason) == (sample.text, sample.finish_reason)
            assert [each.logprob for each in choice.logprobs.content] == sample.logprobs
            assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
        assert got.usage.prompt_tokens == len(want.prompt_token_ids)
        assert got.usage.completion_tokens == sum(len(sample.token_ids) for sample in want.outputs)
    assert streamed.usage.prompt_tokens_details.cached_tokens >= 16
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]


def test_a_tools_round_trip(client, server):
    request = {"model": NAME, "messages": HI, "tools": TOOLS, "tool_choice": TOOLS[0], "seed": 0}
    (choice,) = client.chat.completions.create(**request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    with client.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.arguments) == (call.id, call.function.arguments)

    history = [*HI, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    answer = client.chat.completions.create(model=NAME, messages=history, tools=TOOLS, max_tokens=2)
    tokens = server.ask("/tokenize", {"messages": history, "tools": TOOLS})[1]["tokens"]
    prompt = server.ask("/detokenize", {"tokens": tokens})[1]["prompt"]
    assert answer.usage.prompt_tokens == len(tokens) and "tool: rain" in prompt
    assert json.dumps(json.loads(call.function.arguments), ensure_ascii=False) in prompt


def test_calls_that_the_model_chose_to_make(client):
    said = 'So.<tool_call>{"name": "now"}</tool_call><tool_call>{"name": "now"}</tool_call>'
    request = {"model": NAME, "messages": HI, "tools": TOOLS, "extra_body": {"choice": [said]}}
    request["logit_bias"] = {"247": -100}  # the mark's own token, with which the grammar lets any call begin
    for parallel, count in (True, 2), (False, 1):
        (choice,) = client.chat.completions.create(**request, parallel_tool_calls=parallel).choices
        assert (choice.message.content, len(choice.message.tool_calls)) == ("So.", count)


def test_parse_after_reasoning(client):
    options = {"reasoning_effort": "high", "temperature": 0, "extra_body": {"thinking_token_budget": 4}}
    options["logit_bias"] = {str(ord("x")): 100}
    result = client.chat.completions.parse(model=NAME, messages=HI, response_format=Weather, **options)
    assert isinstance(result.choices[0].message.parsed, Weather) and result.choices[0].message.reasoning == "xxxx"
    assert result.usage.completion_tokens_details.reasoning_tokens == 4


def test_completions_with_echo_and_token_ids(client, offline):
    request = {"model": NAME, "prompt": ["añb", "cd"], "echo": True, "logprobs": 1, "max_tokens": 3, "temperature": 0}
    wanted = offline.generate(request["prompt"], SamplingParams(max_tokens=3, temperature=0, prompt_logprobs=0))
    choices, chunks = client.completions.create(**request).choices, client.completions.create(**request, stream=True)
    pieces = [chunk.choices[0] for chunk in chunks]
    for choice, want in zip(choices, wanted, strict=True):
        assert choice.text == want.prompt + want.text == "".join(p.text for p in pieces if p.index == choice.index)
        assert choice.logprobs.token_logprobs[: len(want.prompt_logprobs)] == want.prompt_logprobs
    assert choices[0].logprobs.tokens[:5] == ["<s>", "a", r"bytes:\xc3", r"bytes:\xb1", "b"]
    assert choices[0].logprobs.text_offset[:6] == [0, 0, 1, 1, 2, 3]
    by_ids = client.completions.create(model=NAME, prompt=wanted[0].prompt_token_ids, echo=True, max_tokens=0)
    assert by_ids.choices[0].text == "añb"
    stopped = client.completions.create(model=NAME, prompt="a", stop="yy", logit_bias={str(ord("y")): 100})
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == (
        "",
        "stop",
        2,
    )


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_the_clients_own(client, stream):
    def refusal(kind, client=client, **changes):
        with pytest.raises(kind) as error:
            client.chat.completions.create(**{"model": NAME, "messages": HI, "stream": stream} | changes)
        return error.value.param, error.value.code

    assert refusal(openai.AuthenticationError, client.with_options(api_key="no")) == (None, "invalid_api_key")
    assert refusal(openai.NotFoundError, model="other") == ("model", "model_not_found")
    long = [{"role": "user", "content": "a" * 5_000_000}]
    assert refusal(openai.BadRequestError, messages=long) == ("messages", "context_length_exceeded")
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": []}}}
    assert refusal(openai.BadRequestError, response_format=schema)[0] == "response_format"
    assert refusal(openai.BadRequestError, tool_choice="required")[0] == "tool_choice"
    assert refusal(openai.BadRequestError, logit_bias={"999": 1})[0] == "logit_bias"
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert refusal(openai.BadRequestError, messages=picture)[0] == "messages"


def test_langchain(server):
    langchain = pytest.importorskip("langchain_openai")
    model = langchain.ChatOpenAI(base_url=f"{server.url}/v1", api_key=KEY, model=NAME, seed=1, max_tokens=200)
    short = model.bind(max_completion_tokens=8)
    assert short.invoke("Hi").content == "".join(chunk.content for chunk in short.stream("Hi"))
    assert isinstance(model.with_structured_output(Weather).invoke("Hi"), Weather)
    assert isinstance(model.with_structured_output(Weather, method="function_calling").invoke("Hi"), Weather)


def test_the_harness_scores_as_it_does_in_process(server, offline, monkeypatch):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from mirgemm.integrations.lm_eval import HarnessModel

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    options = {"tokenizer": str(server.model), "tokenizer_backend": "huggingface", "add_bos_token": True}
    remote = LocalCompletionsAPI(base_url=server.url + COMPLETIONS, model=NAME, batch_size=2, **options)
    pairs = [("The sky is", " blue"), ("The sky is", " grün"), ("a", "b")]
    scoring = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    writing = [Instance("generate_until", {}, ("The sky", {"until": ["\n"], "max_gen_toks": 8}), 0)]
    local = HarnessModel(offline)
    for got, want in zip(remote.loglikelihood(scoring), local.loglikelihood(scoring), strict=True):
        assert got == (pytest.approx(want[0], abs=1e-9), want[1])
    assert remote.generate_until(writing) == local.generate_until(writing)


def test_the_key_guards_all_but_health(server):
    assert server.ask("/health", key="")[0] == 200
    assert {server.ask(path, key=KEY[:-1])[0] for path in ("/metrics", "/v1/models", "/tokenize", "/docs")} == {401}
    assert [server.ask(path)[0] for path in ("/docs", CHAT)] == [404, 405]


def test_a_body_past_the_limit_is_refused_declared_or_not(server):
    assert server.ask(CHAT, b" " * (9 << 20))[0] == server.ask(CHAT, iter([b" " * (1 << 20)] * 9))[0] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_empty_it(server, client, stream):
    before = server.metrics()["generated_tokens_total"]
    with closing(server.send(COMPLETIONS, ENDLESS | {"n": QUEUE, "stream": stream})):
        wait_for(lambda: server.metrics()["running"])
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model=NAME, prompt="a")
    server.wait_until_idle()
    assert server.metrics()["generated_tokens_total"] - before < 16 * CONTEXT


def test_soak(server):
    """A fifth of the clients leave, a tenth are wrong, and more come at once than the queue holds. The rest must get
    the very answer that they get alone. MIRGEMM_SOAK sets the number of requests."""
    count = int(os.environ.get("MIRGEMM_SOAK", 120))
    kinds = {}, {"n": 2}, {"regex": "[a-z]{2,6}"}, {"stop": ["a", "e"], "logprobs": True}
    good = [{"messages": HI * (1 + seed), "seed": seed, "max_tokens": 5} | kinds[seed % 4] for seed in range(8)]
    bad = b"{", b"[" * 999, {"messages": HI, "regex": "("}, {"messages": HI * 999}, {"messages": HI, "top_q": 1}
    alone = [server.ask(CHAT, body)[1]["choices"] for body in good]

    def leave():
        """The status comes with the stream's first token."""
        with closing(server.send(COMPLETIONS, ENDLESS | {"stream": True})) as connection:
            return connection.getresponse().status, None

    def visit(number):
        """Gives how often it was turned away."""
        chance, refusals, leaves = random.Random(number), 0, number % 5 == 0
        which, stream = chance.randrange(len(good)), chance.random() < 0.5
        body = chance.choice(bad) if number % 10 == 1 else good[which] | {"stream": stream}
        while (response := leave() if leaves else server.ask(CHAT, body))[0] == 429:
            refusals += 1
            time.sleep(chance.uniform(0, min(0.1 * 2**refusals, count / 500)))
        status, answer = response
        assert status == (400 if number % 10 == 1 else 200), answer
        if leaves or status == 400:
            return refusals
        if stream:
            pieces = [chunk["choices"][0] for chunk in events(answer)]
            for choice in alone[which]:
                text = "".join(each["delta"].get("content", "") for each in pieces if each["index"] == choice["index"])
                assert text == choice["message"]["content"]
        else:
            assert answer["choices"] == alone[which]
        return refusals

    left = f'requests_total{{route="{COMPLETIONS}",status="499"}}'
    refusals, memory, left_before = 0, [], server.metrics().get(left, 0)
    for part in range(2):
        with ThreadPoolExecutor(QUEUE + 16) as pool:
            refusals += sum(pool.map(visit, range(part * count // 2, (part + 1) * count // 2)))
        server.wait_until_idle()
        memory.append(server.metrics().get("process_resident_memory_bytes", 0) / 2**20)
    print(f"{count} requests, {refusals} refusals; {memory[0]:.0f} MiB halfway and {memory[1]:.0f} MiB at the end")
    assert refusals and (count < 5000 or memory[1] < 1.02 * memory[0])
    metrics = server.metrics()
    assert metrics[left] - left_before == count // 5
    assert metrics["time_to_first_token_seconds_count"] and metrics["time_between_tokens_seconds_count"]
    assert not any(re.search('status="5', name) for name in metrics)
    assert server.log.read_text().splitlines()[-1].startswith("Serving")  # no prompt, and no warning either


def test_sigterm_finishes_what_is_running(server):
    """It ends the server, and so comes last."""
    request = ENDLESS | {"max_tokens": 100, "stream": True, "stream_options": {"include_usage": True}}
    with closing(server.send(COMPLETIONS, request)) as connection:
        response = connection.getresponse()
        server.process.terminate()
        assert events(response.read().decode())[-1]["usage"]["completion_tokens"] == 100
    assert server.process.wait(60) == 0
