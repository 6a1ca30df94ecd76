"""Reading a request's body. None of this needs the `serve` extra."""

import subprocess
import sys

import pytest
from server_support import HI

from mirgemm import SamplingParams
from mirgemm.server.errors import ApiError
from mirgemm.server.limits import parse_body
from mirgemm.server.requests import Model, bounded, chat_job, completion_job

MODEL = Model("tiny", SamplingParams(temperature=0), "")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("messages", None), ("messages", []), ("temperature", 2.5), ("temperature", "1"), ("n", 129), ("n", True),
        ("max_tokens", 0), ("top_logprobs", 2), ("logprobs", 3), ("stop", ["a"] * 65), ("stop", [1]), ("seed", 1.5),
        ("logit_bias", {"a": 1}), ("min_p", 2), ("stream", "yes"), ("store", True), ("audio", {}), ("functions", []),
        ("modalities", ["audio"]), ("chat_template", "{{ 1 }}"), ("chat_template_kwargs", {"chat_template": ""}),
        ("reasoning_effort", "low"), ("tools", [{"type": "custom"}]), ("logits_processors", []), ("choice", []),
        ("response_format", {"type": "xml"}), ("response_format", {"type": "json_schema"}),
        ("chat_template_kwargs", {"tools": []}), ("stream_options", {"a": 1}),
        ("messages", [{"role": "narrator", "content": "a"}]),
    ],
)  # fmt: skip
def test_a_field_that_cannot_be_honoured_is_named(name, value):
    with pytest.raises(ApiError, match=name) as error:
        chat_job({"messages": HI, name: value}, MODEL)
    assert error.value.status == 400 and error.value.param.startswith(name)


@pytest.mark.parametrize(
    ("name", "value"), [("prompt", [[1], 2]), ("prompt", {}), ("prompt", ["a"] * 1025), ("suffix", "a"), ("best_of", 2)]
)
def test_the_same_for_a_completion(name, value):
    with pytest.raises(ApiError, match=name):
        completion_job({"prompt": "a", name: value}, MODEL)


def test_a_response_is_bounded():
    scoring = completion_job({"prompt": [[1]] * 64, "echo": True, "logprobs": 1, "max_tokens": 1}, MODEL)  # lm-eval's
    assert bounded(scoring, 8192, echoed=64 * 8191) == scoring
    chat = {"messages": HI, "logprobs": True, "top_logprobs": 15, "n": 128}
    assert bounded(chat_job(chat, MODEL), 8192, echoed=0).params.max_tokens == 1024
    with pytest.raises(ApiError, match="the limit is"):
        bounded(chat_job(chat | {"max_tokens": 1025}, MODEL), 8192, echoed=0)


def test_defaults_and_fields_that_ask_for_nothing():
    idle = {"user": "a", "store": False, "audio": None, "stop": "", "tools": [], "response_format": {"type": "text"}}
    assert chat_job({"messages": HI, **idle}, MODEL).params == SamplingParams(max_tokens=None)
    sampling = Model(None, SamplingParams(temperature=0.6, top_k=20), None)
    assert completion_job({"prompt": "a"}, sampling).params == SamplingParams(max_tokens=16, temperature=0.6, top_k=20)
    assert completion_job({"prompt": "a", "top_p": 0.5}, sampling).params == SamplingParams(max_tokens=16, top_p=0.5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"a": NaN}', "not valid JSON"),
        (b"\xff", "not valid JSON"),
        (b"[]", "a JSON object"),
        (b'{"a":' + b"[" * 128 + b"]" * 128 + b"}", "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=range(5),
)
def test_a_bad_body(data, message):
    with pytest.raises(ApiError, match=message):
        parse_body(data)


def test_brackets_in_text_are_not_nesting():
    assert parse_body(b'\xef\xbb\xbf{"a": "' + b"[" * 999 + b'"}') == {"a": "[" * 999}


def test_requests_and_responses_import_no_web_framework():
    check = "import sys, mirgemm.server.responses; assert not {'fastapi', 'starlette'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)
