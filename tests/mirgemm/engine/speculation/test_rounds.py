"""Whatever is drafted, a request gets the bits that it would get without."""

import os
from dataclasses import replace

import pytest
from engine_support import SMOLLM2, edit_json, has_all_pages, talking
from family_support import save

from mirgemm import LLM, CheckpointError, SamplingParams
from mirgemm.engine.speculation.ngrams import Continuation, Ngrams

PROMPTS = [[5 + row % 2] * (13 + row) + [20 + row] for row in range(8)]
POLICIES = [
    {"temperature": 0},
    {"top_p": 0.8, "n": 2},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"min_tokens": 9, "stop_token_ids": range(0, 128, 3)},
    {"logits_processors": [lambda generated, logits: logits.roll(sum(generated))]},
    {"prompt_logprobs": 1},
]
TEXT_POLICIES = [{"regex": "[a-c]{20}"}, {"stop": list("aeiouAEIOU"), "min_tokens": 6}]
FP8 = {"kv_cache_dtype": "fp8", "activations": "fp8"}
PRESSED = {"max_num_seqs": 6, "max_num_batched_tokens": 45, "kv_cache_tokens": 128}


def foresee(monkeypatch, results, is_wrong):
    """Drafts are the known results, except at the positions for which `is_wrong`."""
    known = [each.prompt_token_ids + each.token_ids for result in results for each in result.outputs]

    def continuation(ngrams, count):
        tokens = list(ngrams._tokens)
        rest = next((each[len(tokens) :] for each in known if each[: len(tokens)] == tokens), [])
        return Continuation([token ^ is_wrong(len(tokens) + index) for index, token in enumerate(rest[:count])], 4)

    monkeypatch.setattr(Ngrams, "continuation", continuation)


def policies(chosen):
    return [
        SamplingParams(max_tokens=22, seed=seed, ignore_eos=True, logprobs=seed % 3 or None, **policy)
        for seed, policy in enumerate(chosen)
    ]


@pytest.mark.parametrize("name", ["mistral-bf16", "gptoss-mxfp4", "qwen3_5"])
def test_mixed_drafts_change_no_bit_under_any_policy_or_pressure(name, device, checkpoints, tmp_path, monkeypatch):
    folder, params = checkpoints / name, policies(POLICIES)
    if name == "mistral-bf16":
        folder, params = talking(tmp_path / "talker"), policies(POLICIES + TEXT_POLICIES)
        edit_json(folder / "config.json", sliding_window=None)
    elif not folder.exists():
        save(name, folder := tmp_path)
    prompts, options = PROMPTS[: len(params)], {"device": device, "deterministic": True, "max_model_len": 64}
    expected = LLM(folder, kv_cache_tokens=1024, **options).generate(prompts, params)
    foresee(monkeypatch, expected, lambda position: position % 5 == 0 or position % 7 == 0)
    llm = LLM(folder, speculative_config={"method": "ngram", "adaptive": False}, **PRESSED, **options)
    core = llm._engine._core
    core.worker.shapes = core.speculator._shapes = replace(core.worker.shapes, graphs=True)  # pads on the CPU too
    assert llm.generate(prompts, params) == expected
    stats = llm.stats
    assert 20 < stats.accepted_tokens < stats.drafted_tokens and stats.preemptions and has_all_pages(llm)
    assert stats.cached_tokens or name != "mistral-bf16"  # the others have too few prompts that share a page


@pytest.mark.parametrize(("name", "fp8"), [("gptoss-mxfp4", True), ("qwen3_5", False)])
def test_steps_that_are_packed_before_their_round_is_over_change_no_bit(
    name, fp8, device, checkpoints, tmp_path, monkeypatch
):
    """With no grammar or processor the host never waits for a round, whether a round, a prefill or a decode follows."""
    folder, params = checkpoints / name, policies([*POLICIES[:4], {"frequency_penalty": -2}, POLICIES[1]])
    params = [replace(each, max_tokens=26 - 3 * row) for row, each in enumerate(params)]
    if not folder.exists():
        save(name, folder := tmp_path)
    options = {"device": device, "deterministic": True, "max_model_len": 64} | (FP8 if fp8 else {})
    expected = LLM(folder, kv_cache_tokens=1024, **options).generate(PROMPTS[:6], params)
    foresee(monkeypatch, expected, lambda position: position % 7 == 0)
    config = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 3}
    llm = LLM(folder, speculative_config=config, **PRESSED | {"max_num_seqs": 4, "kv_cache_tokens": 112}, **options)
    worker, followers = llm._engine._core.worker, set()
    run = worker.run

    def watched(step):
        followers.add((step.follows_round, step.shape.verifies, step.shape.is_decode))
        run(step)

    monkeypatch.setattr(worker, "run", watched)
    assert llm.generate(PROMPTS[:6], params) == expected
    stats = llm.stats
    assert 20 < stats.accepted_tokens < stats.drafted_tokens and stats.preemptions and has_all_pages(llm)
    assert followers >= {(True, True, False), (True, False, False), (True, False, True)}


@pytest.mark.parametrize("wrong", [False, True])
def test_it_drafts_all_that_it_may_while_drafts_are_kept_and_gives_up_when_none_is(talker, device, monkeypatch, wrong):
    options = {"device": device, "deterministic": True, "kv_cache_tokens": 256}
    params = SamplingParams(max_tokens=81, temperature=0, ignore_eos=True, logprobs=1)
    expected = LLM(talker, **options).generate([7], params)
    foresee(monkeypatch, expected, lambda _: wrong)
    llm = LLM(talker, speculative_config={"method": "ngram"}, **options)
    assert llm.generate([7], params) == expected
    stats = llm.stats
    if wrong:
        assert stats.accepted_tokens == 0 < stats.drafted_tokens and llm.generate([7], params) == expected
        assert llm.stats.drafted_tokens - stats.drafted_tokens < stats.drafted_tokens / 5
    else:
        assert stats.accepted_tokens == stats.drafted_tokens and stats.steps <= 12


def test_a_processor_that_fails_among_the_drafts_ends_only_its_request(talker, device, monkeypatch):
    options = {"device": device, "deterministic": True, "kv_cache_tokens": 256}
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    foresee(monkeypatch, expected := LLM(talker, **options).generate([7], params), lambda _: False)
    llm, calls = LLM(talker, speculative_config={"method": "ngram"}, **options), []

    def failing(generated, logits):
        calls.append(len(generated))
        return logits + 0 // (4 - len(generated))

    with llm.session() as session:
        good, bad = session.generate([7], params), session.generate([7], replace(params, logits_processors=[failing]))
        while session.wait():
            pass
    assert [good.result()] == expected and isinstance(bad.error, ZeroDivisionError)
    assert calls == [0, 1, 2, 3, 4] and llm.stats.steps <= 4 and has_all_pages(llm)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "expected a dict"),
        ({}, "method is None"),
        ({"method": "eagle3"}, "method is 'eagle3'; expected one of ngram, mtp, dflash"),
        ({"method": "ngram", "depth": 2}, "the key 'depth'"),
        ({"method": "ngram", "model": "other"}, 'model is .* "ngram" has no use'),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens is 0"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 3}, "prompt_lookup_min is 5"),
        ({"method": "dflash"}, "model is None"),
        ({"method": "mtp", "quantization": ""}, "quantization is ''; expected one of nvfp4"),
        ({"method": "MTP"}, '"mtp" needs the head of .* is mistral'),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(checkpoints, config, message):
    with pytest.raises((ValueError, CheckpointError), match=message):
        LLM(checkpoints / "mistral-bf16", device="cpu", speculative_config=config)


def test_the_command_tells_the_acceptance(talker, command):
    flags = "--no-chat", "--regex", "(ab){20}", "--speculative-config", '{"method": "ngram"}', "--kv-cache-tokens", 256
    status, out, err = command("generate", talker, "abab", *flags)
    assert (status, out.strip()) == (0, "ab" * 20) and "drafts accepted" in err.splitlines()[-1]


@pytest.mark.skipif(not os.environ.get("MIRGEMM_REAL_MODEL"), reason="MIRGEMM_REAL_MODEL is not set")
def test_a_real_model_repeats_a_passage_in_half_the_steps():
    passage = (
        "The river rose in the night, and by morning the lower fields were under water. The farmers moved their "
        "cattle to the ridge, where the old chapel stands, and waited there for three days until the road was dry."
    )
    llm = LLM(SMOLLM2, max_model_len=256, speculative_config={"method": "ngram"})
    question = [{"role": "user", "content": f"Repeat this text exactly, word for word:\n\n{passage}"}]
    (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=48))
    print(result.text, llm.stats)
    assert "the old chapel" in result.text and 2 * llm.stats.steps <= len(result.token_ids)
