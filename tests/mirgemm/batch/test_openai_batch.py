"""Files in OpenAI's batch format."""

import pytest
from batch_support import Job
from chat_support import TOOLS
from engine_support import write_lines

from mirgemm import LLM, SamplingParams

HI = [{"role": "user", "content": "Hi"}]


def line(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


@pytest.fixture
def job(command, talker, tmp_path):
    return Job(command, talker, tmp_path / "in.jsonl", tmp_path / "out.jsonl")


def test_answers_are_those_of_the_llm_in_openais_types(job):
    types = pytest.importorskip("openai.types")
    lines = [
        line("chat", messages=HI, n=2, seed=1, temperature=1),
        line("texts", "/v1/completions", prompt=["a", "b"], max_tokens=2),
        line("call", messages=HI, tools=TOOLS, tool_choice=TOOLS[1], max_completion_tokens=99),
    ]
    write_lines(job.input, lines)
    results = job.run("--temperature", 0, "--logprobs", 1)
    assert [(each["custom_id"], each["error"]) for each in results] == [(each["custom_id"], None) for each in lines]
    assert len({each["id"] for each in results}) == 3
    chat, texts, call = (each["response"]["body"] for each in results)

    llm = LLM(job.model, device="cpu", deterministic=True, kv_cache_tokens=1024)
    (wanted,) = llm.chat(HI, SamplingParams(n=2, seed=1, max_tokens=4, logprobs=1))
    for choice, sample in zip(types.chat.ChatCompletion(**chat).choices, wanted.outputs, strict=True):
        assert choice.message.content == sample.text
        assert [each.logprob for each in choice.logprobs.content] == sample.logprobs
    greedy = llm.generate(["a", "b"], SamplingParams(max_tokens=2, temperature=0))
    assert [choice.text for choice in types.Completion(**texts).choices] == [each.text for each in greedy]
    assert types.chat.ChatCompletion(**call).choices[0].message.tool_calls[0].function.name == "now"


def test_a_bad_line_is_an_error_that_names_its_field(job):
    bad = {
        "max_token": line("a", messages=HI, max_token=1),
        "stream": line("b", messages=HI, stream=True),
        "url": line("c", "/v1/embeddings", input="a"),
        "prompt": line("d", "/v1/completions", prompt=[[5], [999]]),
        None: {"prompt": "in the other format"},
    }
    write_lines(job.input, [*bad.values(), line("good", messages=HI)])
    *errors, good = job.run()
    assert good["response"]["status_code"] == 200
    for number, ((param, given), result) in enumerate(zip(bad.items(), errors, strict=True), 1):
        assert (result["custom_id"], result["error"]["line"]) == (given.get("custom_id"), number)
        assert (result["response"]["status_code"], result["response"]["body"]["error"]["param"]) == (400, param)


def test_a_resumed_job_writes_what_one_run_does(job, monkeypatch):
    write_lines(job.input, [line(row, messages=HI * 9, seed=row, max_tokens=9 - row) for row in range(8)])
    assert job.run_until(monkeypatch, 3) == [7, 6, 5]
    resumed = job.run()
    job.output.write_text(job.output.read_text().splitlines(keepends=True)[0])
    assert job.run() == resumed
