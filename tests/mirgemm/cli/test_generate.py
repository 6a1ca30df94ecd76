"""`mirgemm generate` on prompts, and what all subcommands share."""

import inspect
import io
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
from engine_support import ROOT

from mirgemm import LLM, SamplingParams
from mirgemm.cli import arguments, generate

SMALL = "--device", "cpu", "--kv-cache-tokens", 256, "--max-tokens", 8


def test_prompts_are_answered_through_the_template_or_without(command, talker, monkeypatch):
    llm, params = LLM(talker, device="cpu", kv_cache_tokens=256), SamplingParams(max_tokens=8, temperature=0)
    first, second = llm.chat([[{"role": "user", "content": text}] for text in ("one", "two")], params)
    status, out, errors = command("generate", talker, "one", *SMALL, "two")
    assert (status, out) == (0, f"{first.text}\n\n{second.text}\n")
    assert re.search(r"cpu, bf16: 16 tokens, [\d.]+ tokens/s\n$", errors)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfone\r\n")))
    assert command("generate", talker, "--no-chat", *SMALL)[1] == llm.generate("one", params)[0].text + "\n"


def test_options_reach_the_engine(command, talker):
    _, out, errors = command("generate", talker, "a", *SMALL, "--quantize", "NVFP4", "--deterministic", "--seed", 1)
    assert "cpu, nvfp4" in errors and out
    assert arguments.ENGINE_FLAGS.keys() <= inspect.signature(LLM).parameters.keys()
    assert generate._SAMPLING.keys() <= vars(SamplingParams()).keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "--temperature", "nan"], "temperature must be"),
        ([""], "The prompt is empty"),
        (["a", "--plans", "/no/bundle"], "mirgemm precompile"),
        (["--input", "in.jsonl"], "--input and --output"),
        (["a", "--replicas", "2"], "--replicas"),
        (["--input", "/no/in.jsonl", "--output", "/no/out.jsonl"], "no file /no/in.jsonl"),
    ],
)
def test_an_error_prints_its_message_alone(command, talker, arguments, message):
    status, out, errors = command("generate", talker, *SMALL, *arguments)
    assert (status, out) == (1, "") and message in errors and "Traceback" not in errors


def test_newer_flags_take_no_abbreviation_from_older_ones(command, monkeypatch):
    monkeypatch.setattr(generate, "run", run := Mock())
    command("generate", "m", "--out", "x", "--ch={}", "--pr", 1, "--min", 0.5, "--log", 2, "--en", "--output-p", "y")
    wanted = {"presence_penalty": 1, "min_p": 0.5, "logprobs": 2, "enable_prefix_caching": True, "output_prefix": "y"}
    (args,) = run.call_args.args
    assert args.output.name == "x" and wanted.items() <= vars(args).items()


def test_the_servers_seed_reaches_the_engine(command, monkeypatch):
    pytest.importorskip("fastapi")
    monkeypatch.setattr("mirgemm.async_llm.AsyncLLM", load := Mock(side_effect=ValueError))
    command("serve", "m", "--port", 0, "--seed", 1)
    assert load.call_args.kwargs["seed"] == 1


def test_a_missing_folder(command):
    assert command("generate", "/no/model", "a", *SMALL) == (1, "", "There is no folder /no/model\n")


def test_help_does_not_wait_for_torch():
    script = """
import contextlib, sys
from mirgemm.cli import main
for words in [], ["generate"], ["check"], ["quantize"], ["precompile"], ["plans"]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
sys.exit("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).count("usage: mirgemm") == 6
