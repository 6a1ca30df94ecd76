"""Structured output."""

import json
import os
import re
import sys
import threading
from dataclasses import replace

import pytest
from engine_support import HARMONY, SMOLLM2, THINK, saying, talking

from mirgemm import LLM, SamplingParams
from mirgemm.text import constraint

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def test_without_the_extra_the_message_says_what_to_install(talker, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r"pip install 'mirgemm\[structured\]'"):
        LLM(talker, device="cpu", kv_cache_tokens=64).generate("a", SamplingParams(regex="a"))


def test_each_row_follows_its_own_grammar_or_none(llm):
    pytest.importorskip("llguidance")
    jsonschema = pytest.importorskip("jsonschema")
    kinds = {"json_schema": SCHEMA}, {"regex": r"[0-9]{2,4}-é"}, {}
    params = [SamplingParams(max_tokens=60, seed=seed, **kind) for seed in range(8) for kind in kinds]
    results = llm.generate(["a"] * len(params), params)
    for as_json, as_regex, free in zip(*[iter(results)] * 3, strict=True):
        jsonschema.validate(json.loads(as_json.text), SCHEMA)
        assert re.fullmatch(r"[0-9]{2,4}-é", as_regex.text) and not free.text.startswith('{"')
        assert as_json.finish_reason == as_regex.finish_reason == "stop"


@pytest.mark.parametrize("kind", [{"regex": "("}, {"json_schema": {"type": "thing"}}, {"json_schema": {"enum": []}}])
def test_a_bad_grammar_is_refused_by_name(talker, kind):
    pytest.importorskip("llguidance")
    with pytest.raises(ValueError, match=next(iter(kind))):
        LLM(talker, device="cpu", kv_cache_tokens=64).generate("a", SamplingParams(**kind))


@pytest.mark.parametrize(
    ("markers", "thought"),
    [(THINK, "<think>so</think>"), (HARMONY, "<|channel|>analysis<|message|>so<|end|><|channel|>final<|message|>")],
)
def test_a_grammar_leaves_reasoning_free(tmp_path, markers, thought):
    pytest.importorskip("llguidance")
    llm = LLM(talking(tmp_path / "model", markers=markers), device="cpu", kv_cache_tokens=256)
    start = saying(thought, markers)

    def then_freely(generated, logits):
        return start.logits_processors[0](generated, logits) if len(generated) < start.max_tokens else logits

    params = replace(start, max_tokens=99, regex=" (yes|no)", logits_processors=[then_freely])
    (result,) = llm.chat([{"role": "user", "content": "?"}], params)
    assert result.reasoning == "so" and result.text in (" yes", " no")


@pytest.mark.skipif(not os.environ.get("MIRGEMM_REAL_MODEL"), reason="MIRGEMM_REAL_MODEL is not set")
def test_100_sampled_answers_of_a_real_model_validate():
    import jsonschema

    question = [{"role": "user", "content": "Invent a person: name and age, in JSON."}]
    params = [
        SamplingParams(max_tokens=40, seed=seed, json_schema=SCHEMA if seed < 100 else None) for seed in range(110)
    ]
    results = LLM(SMOLLM2, max_model_len=128).chat([question] * 110, params)
    for result in results[:100]:
        jsonschema.validate(json.loads(result.text), SCHEMA)
    assert len({result.text for result in results[:100]}) > 20
    assert not any(result.text.startswith('{"name": ') for result in results[100:])


@pytest.mark.parametrize(
    ("stops", "text", "reason"),
    [({"stop": "c"}, "éb", "stop"), ({"stop": "b"}, "é", "length"), ({"stop_token_ids": [ord("b")]}, "é", "length")],
)
def test_a_stop_that_cuts_a_grammars_text_short_is_not_called_one(llm, stops, text, reason):
    pytest.importorskip("llguidance")
    (result,) = llm.generate("a", saying("ébcd", regex="éb(cd)?", **stops))
    assert (result.text, result.finish_reason) == (text, reason)


def test_a_stream_with_slow_masks_holds_up_no_other_and_keeps_its_bits(talker, device, monkeypatch):
    pytest.importorskip("llguidance")
    llm = LLM(talker, device=device, deterministic=True, kv_cache_tokens=256)
    params = [SamplingParams(seed=1, logprobs=1, regex="[a-z]{9}"), SamplingParams(seed=2, max_tokens=9)]
    expected, go_on, mask_alone = llm.generate(["a", "b"], params), threading.Event(), constraint.Constraint._mask_alone
    monkeypatch.setattr(constraint, "_SLOW_STEP_SECONDS", -1)
    monkeypatch.setattr(constraint.Constraint, "_mask_alone", lambda self: go_on.wait(60) and mask_alone(self))
    with llm.session() as session:
        slow, other = (session.generate(*each, streamed=True) for each in zip("ab", params, strict=True))
        while not other.done:
            session.wait()
        assert sum(len(delta.token_ids) for delta in slow.deltas()) == 1
        go_on.set()
        while session.wait():
            pass
    assert [slow.result(), other.result()] == expected
