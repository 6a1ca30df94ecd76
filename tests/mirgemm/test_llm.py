"""`LLM` as its users call it."""

import gc
import json
import logging
import math
import subprocess
import sys
import weakref
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine_support import ROOT, edit_json, eventually, has_all_pages, saying

from cutlass_plans import PlanError
from mirgemm import LLM, CheckpointError, SamplingParams, devices

ONE = SamplingParams(max_tokens=1)
HELLO = [{"role": "user", "content": "hi"}]


def load(folder, **options):
    return LLM(folder, device="cpu", kv_cache_tokens=512, **options)


def test_every_form_of_a_prompt(llm):
    for prompts in "ab", ["ab"], "<s>ab", [1, 97, 98], [(1, 97, 98)], np.array([[1, 97, 98]]), iter(["ab"]):
        assert [result.prompt_token_ids for result in llm.generate(prompts, ONE)] == [[1, 97, 98]]
    assert llm.generate([]) == llm.chat([]) == []


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ("", ONE, "empty"),
        (["a", []], ONE, "index 1: The prompt is empty"),
        ([[1, 256]], ONE, "token id 256"),
        ([[1.5]], ONE, "list of token ids"),
        ([None], ONE, "list of token ids"),
        ([b"ab"], ONE, "list of token ids"),
        ("a" * 256, ONE, "257 tokens, and max_model_len is 256"),
        ("\ud800", ONE, "Unicode"),
        (None, ONE, "prompts must be"),
        (["a", "b"], [ONE], "1 policies for 2 prompts"),
        ("a", {"max_tokens": 1}, "SamplingParams"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_calls_are_refused_before_any_work(talker, prompts, params, message):
    llm = load(talker, max_model_len=256)
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)
    assert llm.stats.steps == 0 and has_all_pages(llm)


@pytest.mark.parametrize(
    "option",
    [
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"max_model_len": 10**6},
        {"max_num_seqs": 0},
        {"kv_cache_tokens": 16, "max_model_len": 100},
        {"gpu_memory_utilization": 90},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(talker, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LLM(talker, **{"device": "cpu"} | option)


def test_an_unsupported_gpu_is_named(talker, monkeypatch):
    monkeypatch.setattr("mirgemm.driver.choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="A100", major=8, minor=0))
    with pytest.raises(PlanError, match="A100.*H100"):
        LLM(talker)


def test_auto_says_once_that_it_uses_the_cpu(talker, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    devices._fall_back_to_cpu.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert [LLM(talker, kv_cache_tokens=16).device.type for _ in range(2)] == ["cpu"] * 2
    assert caplog.text.count("on the CPU") == 1


def test_the_ways_to_end(llm):
    ended, ignored, stopped, none = llm.generate(
        ["a"] * 4,
        [saying("ab</s>c"), saying("ab</s>c", ignore_eos=True), saying("abcd", stop_token_ids=[99]), saying("")],
    )
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("ab", [97, 98, 2], "stop")
    assert (ignored.text, ignored.finish_reason) == ("abc", "length")
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("ab", [97, 98, 99], "stop")
    assert (none.text, none.token_ids, none.finish_reason) == ("", [], "length")
    filled, full = llm.generate([[5] * 250, [5] * 256], SamplingParams(max_tokens=None, ignore_eos=True))
    assert (len(filled.token_ids), filled.finish_reason, full.token_ids) == (6, "length", [])


def test_each_eos_of_the_generation_config_stops(talker):
    edit_json(talker / "generation_config.json", eos_token_id=[98, 99])
    assert [each.text for each in load(talker).generate(["a"] * 2, [saying("ab!"), saying("aac!")])] == ["a", "aa"]


def test_the_generation_config_is_the_policy_only_without_params(talker):
    edit_json(talker / "generation_config.json", max_new_tokens=9, do_sample=True, top_k=1, temperature=5.0)
    llm, policy = load(talker), {"max_tokens": 9, "temperature": 5.0}
    greedy = llm.generate("a", SamplingParams(max_tokens=9, temperature=0))
    assert llm.generate("a") == greedy != llm.generate("a", SamplingParams(seed=0, **policy))
    edit_json(talker / "generation_config.json", temperature=-1)
    with pytest.raises(CheckpointError, match=r"generation_config\.json: temperature"):
        load(talker).generate("a")


def test_logprobs_are_the_models_own(talker, device):
    llm = LLM(talker, device=device, deterministic=True, kv_cache_tokens=512, max_num_batched_tokens=13, max_num_seqs=5)
    params = SamplingParams(max_tokens=6, temperature=3, repetition_penalty=2, logprobs=3, prompt_logprobs=2, seed=1)
    llm.generate("cached " * 6, ONE)
    result, plain = llm.generate(["cached " * 6] * 2, [params, ONE])
    ids = result.prompt_token_ids + result.token_ids
    expected = llm.logits(ids)[:-1].log_softmax(-1).cpu()
    assert result.prompt_logprobs[0] is result.prompt_top_logprobs[0] is plain.logprobs is None
    torch.testing.assert_close(
        torch.tensor(result.prompt_logprobs[1:] + result.logprobs), expected[range(len(ids) - 1), ids[1:]]
    )
    for row, top in zip(expected, result.prompt_top_logprobs[1:] + result.top_logprobs, strict=True):
        assert list(top) == row.topk(len(top)).indices.tolist()
    assert (len(result.prompt_top_logprobs[1]), len(result.top_logprobs[0])) == (2, 3)
    (everything,) = llm.generate("a", SamplingParams(max_tokens=1, logprobs=1000))[0].top_logprobs
    assert len(everything) == 256 and sum(map(math.exp, everything.values())) == pytest.approx(1, abs=1e-5)


def test_chat_and_its_stream(llm):
    (result,) = llm.chat(HELLO, saying("añ🙂"))
    assert (result.text, result.reasoning) == ("añ🙂", None)
    assert result.prompt_token_ids == [1, *b"user: hi\nassistant:"]
    assert list(llm.stream(HELLO, saying("añ🙂"))) == ["a", "ñ", "🙂"]


def test_without_a_tokenizer_only_token_ids_serve(checkpoints):
    llm = load(checkpoints / "mistral-bf16")
    assert llm.generate([[5]], ONE)[0].text == ""
    for call in (
        lambda: llm.generate("a"),
        lambda: llm.chat(HELLO),
        lambda: llm.stream([5]),
        lambda: llm.generate([[5]], SamplingParams(stop="a")),
    ):
        with pytest.raises(ValueError, match=r"no tokenizer\.json"):
            call()


def test_a_tokenizer_as_producers_and_editors_leave_it(talker):
    file = talker / "tokenizer.json"
    edit_json(file, truncation={"max_length": 3, "stride": 0, "strategy": "LongestFirst", "direction": "Right"})
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert len(load(talker).generate("abcdef", ONE)[0].prompt_token_ids) == 7
    file.write_text("{")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        load(talker)


def test_a_closed_llm_says_so(llm):
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        llm.generate("a")


def test_the_way_to_a_first_token_imports_nothing_heavy(talker):
    script = f"""
import sys, mirgemm
mirgemm.LLM({str(talker)!r}, device="cpu", kv_cache_tokens=64).chat({HELLO}, mirgemm.SamplingParams(max_tokens=2))
print([name for name in ("transformers", "triton", "torch._dynamo", "ray", "llguidance") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


@pytest.mark.parametrize("options", [{}, {"enable_prefix_caching": False}], ids=["cache", "no cache"])
def test_eight_samples_compute_their_prompt_once(talker, device, options):
    llm, prompt = LLM(talker, device=device, deterministic=True, kv_cache_tokens=1024, **options), list(range(3, 40))
    params = SamplingParams(max_tokens=6, seed=4, n=8, ignore_eos=True, logprobs=0, temperature=3)
    (result,) = llm.generate(prompt, params)
    assert (llm.stats.prompt_tokens, llm.stats.computed_tokens, llm.stats.generated_tokens) == (37, 37 + 8 * 5, 8 * 6)
    assert [each.index for each in result.outputs] == list(range(8))
    assert len({tuple(each.token_ids) for each in result.outputs}) == 8
    assert result.outputs[0].logprobs == llm.generate(prompt, replace(params, n=1))[0].logprobs
    last = result.outputs[-1]
    logprobs = llm.logits(prompt + last.token_ids)[36:-1].log_softmax(-1)[range(6), last.token_ids]
    assert last.cumulative_logprob == pytest.approx(logprobs.sum().item(), abs=1e-4)
    narrow = LLM(talker, device=device, deterministic=True, kv_cache_tokens=64, max_num_seqs=3, **options)
    assert narrow.generate(prompt, params) == [result]
    assert [each.token_ids for each in narrow.generate(prompt, replace(params, max_tokens=0))[0].outputs] == [[]] * 8


def test_biases_and_the_least_number_of_tokens(llm):
    eager_to_end = SamplingParams(temperature=0, logit_bias={2: 200, "97": 100, 98: -math.inf})
    ended, kept_on, by_string, by_token = llm.generate(
        ["a"] * 4,
        [
            eager_to_end,
            replace(eager_to_end, min_tokens=3),
            saying("a.b.c.d", stop=".", min_tokens=2, include_stop_str_in_output=True),
            replace(eager_to_end, logit_bias={99: 100}, stop_token_ids=[99]),
        ],
    )
    assert (ended.token_ids, ended.stop_reason, kept_on.token_ids) == ([2], None, [97, 97, 97, 2])
    assert (by_string.text, by_string.stop_reason, len(by_string.token_ids)) == ("a.b.", ".", 4)
    assert (by_token.finish_reason, by_token.stop_reason) == ("stop", 99)
    with pytest.raises(ValueError, match="logit_bias has the token id 256"):
        llm.generate("a", SamplingParams(logit_bias={256: 1}))


def test_the_seed_of_an_llm_serves_requests_that_have_none(talker):
    params = SamplingParams(max_tokens=5, temperature=9)
    first, same, other = (load(talker, seed=seed).generate(["a", "a"], params) for seed in (1, 1, 2))
    assert first == same != other and first[0] != first[1]


def test_tokenize_and_the_counters(llm):
    assert llm.tokenize("ab") == [1, 97, 98] and llm.tokenize(HELLO) == llm.chat(HELLO, ONE)[0].prompt_token_ids
    assert llm.detokenize([1, 97]) == "<s>a" and llm.detokenize([1, 97], skip_special_tokens=True) == "a"
    assert llm.chat(HELLO, ONE)[0].num_cached_tokens == 16
    stats = llm.stats
    assert (stats.steps, stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (2, 40, 16, 2)
    with pytest.raises(ValueError, match="token id 300"):
        llm.detokenize([300])


def test_a_huge_prompt_is_refused_from_its_beginning(llm):
    with pytest.raises(ValueError, match="15000000 characters.*max_model_len is 256"):
        llm.generate("abc " * 3_750_000)


def test_a_session_takes_requests_while_others_run(llm):
    with llm.session() as session:
        first = session.chat(HELLO, saying("abcdef"), streamed=True)
        assert session.wait() == [first] and [delta.text for delta in first.deltas()] == ["a"]
        second = session.generate("b", saying("xy"))
        while session.wait():
            pass
        left = session.generate("c")
    assert ([delta.text for delta in first.deltas()], second.result().text) == (["bcdef"], "xy")
    assert "cancelled" in str(left.error) and has_all_pages(llm)


def test_a_session_of_a_closed_llm_has_nothing_left_to_wait_for(llm):
    with llm.session() as session:
        llm.close()
        answer = session.generate("a")
        with pytest.raises(ValueError, match="closed"):
            session.wait()
        assert answer.done and not session.unfinished and session.wait() == []


def test_a_stream_takes_a_list_of_one_policy_and_refuses_a_chats_arguments_for_a_prompt(llm):
    assert "".join(llm.stream("b", [saying("xy")])) == "xy"
    with pytest.raises(ValueError, match="need a conversation"):
        list(llm.stream("b", continue_final_message=True))


def test_an_llm_is_freed_though_its_last_step_failed_in_a_processor(talker):
    def fail(*_):
        raise KeyError

    llm = LLM(talker, device="cpu", kv_cache_tokens=64)
    with suppress(KeyError):
        llm.generate("a", SamplingParams(max_tokens=1, logits_processors=[fail]))
    alive = weakref.ref(llm)
    del llm
    assert eventually(lambda: gc.collect() >= 0 and alive() is None)


@pytest.mark.parametrize("caching, cached", [(None, 32), (True, 32), (False, 0)])
def test_the_prefix_cache_is_on_unless_it_is_switched_off(talker, caching, cached):
    llm = LLM(talker, device="cpu", kv_cache_tokens=1024, enable_prefix_caching=caching)
    for _ in range(2):
        (result,) = llm.generate(list(range(3, 40)), SamplingParams(max_tokens=1))
    assert result.num_cached_tokens == cached
