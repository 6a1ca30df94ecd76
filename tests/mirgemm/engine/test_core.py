"""Whatever happens to one call, the engine keeps its pages and serves the next."""

import gc
import random
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_support import ROOT, edit_json, eventually, has_all_pages, saying, talking

from mirgemm import LLM, SamplingParams
from mirgemm.engine.pages import PagePool
from mirgemm.engine.worker import Worker

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=250, logit_bias={97: 100}, logits_processors=[lambda _, x: time.sleep(0.01) or x])


def raising(error, after):
    def processor(generated, logits):
        if len(generated) == after:
            raise error
        return logits

    return SamplingParams(max_tokens=20, ignore_eos=True, logits_processors=[processor])


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_what_a_processor_raises_reaches_its_caller_alone(llm, error):
    stream = llm.stream("beside", saying("another caller's answer"))
    start = next(stream)
    with pytest.raises(error):
        llm.generate(["one", "two" * 20], [raising(error, 3), SamplingParams(max_tokens=200, ignore_eos=True)])
    assert start + "".join(stream) == "another caller's answer"
    assert has_all_pages(llm)


def test_a_failed_step_ends_the_requests_in_it_and_no_others(talker, device, monkeypatch):
    llm = LLM(talker, device=device, max_num_seqs=1, kv_cache_tokens=256)
    expected, run = llm.generate("b" * 40, GREEDY), Worker.run

    def failing_once(worker, step):
        monkeypatch.undo()
        run(worker, step)
        raise MemoryError

    monkeypatch.setattr(Worker, "run", failing_once)
    with llm.session() as session:
        first, waiting = (session.generate(letter * 40, GREEDY) for letter in "ab")
        while session.wait():
            pass
    assert isinstance(first.error, MemoryError) and [waiting.result()] == expected
    assert llm.error is None and has_all_pages(llm)


def test_after_a_fatal_failure_every_call_fails_at_once(llm, monkeypatch):
    stream = llm.stream("a", ENDLESS)
    next(stream)
    monkeypatch.setattr(PagePool, "take", lambda _: 1 / 0)
    for call in lambda: llm.generate("b"), lambda: list(stream), lambda: llm.logits([1]):
        with pytest.raises(RuntimeError, match="engine has failed.*ZeroDivision"):
            call()
    assert isinstance(llm.error.__cause__, ZeroDivisionError)


def test_close_ends_the_calls_under_way(llm):
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(llm.generate, letter, ENDLESS) for letter in "abcd"]
        assert eventually(lambda: llm.stats.running == 4)
        llm.close()
    assert all("closed" in str(call.exception()) for call in calls) and llm.stats.generated_tokens < 4 * 200


def test_a_process_forks_and_exits_with_requests_in_flight(talker):
    script = f"""
import multiprocessing, threading, time
from mirgemm import LLM, SamplingParams
llm = LLM({str(talker)!r}, device="cpu", kv_cache_tokens=512)
llm.generate("a", SamplingParams(max_tokens=2))
child = multiprocessing.get_context("fork").Process(target=llm.generate, args=("a", SamplingParams(max_tokens=2)))
child.start()
child.join(20)
threading.Thread(target=llm.generate, args=("b", SamplingParams(ignore_eos=True)), daemon=True).start()
stream = llm.stream("c", SamplingParams(ignore_eos=True))
next(stream)
print(child.exitcode, llm.stats.running)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, text=True, capture_output=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "0 2\n") and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["gptoss-mxfp4", "gemma4-bf16", "qwen3moe-nvfp4-ct"])
def test_the_callers_modes_of_torch_change_no_logit(checkpoints, device, name):
    def logits():
        with LLM(checkpoints / name, device=device, deterministic=True, kv_cache_tokens=64) as llm:
            return llm.logits([5, 6, 7, 8])

    expected = logits()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(device, torch.bfloat16), torch.inference_mode():
            assert torch.equal(logits(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda _, logits: None, "must return a tensor"),
        (lambda _, logits: logits[:5], r"shape \[256\]"),
        (lambda _, logits: logits * torch.nan, "No token"),
    ],
)
def test_a_bad_result_of_a_processor(llm, processor, message):
    with pytest.raises(ValueError, match=message):
        llm.generate("a", SamplingParams(logits_processors=[processor]))
    assert has_all_pages(llm)


def test_a_processor_cannot_call_its_own_llm(llm):
    with pytest.raises(RuntimeError, match="logits processor"):
        llm.generate("a", SamplingParams(logits_processors=[lambda *_: llm.generate("b")]))
    assert len(llm.generate("a", GREEDY)[0].token_ids) == 12 and has_all_pages(llm)


def test_a_dropped_stream_gives_its_pages_back(llm):
    stream = llm.stream("a", ENDLESS)
    next(stream)
    assert llm.stats.running == 1 and llm.stats.kv_cache_usage > 0
    del stream
    assert has_all_pages(llm) and llm.stats.generated_tokens < 200


def test_threads_get_what_they_would_alone(talker, device):
    llm = LLM(talker, device=device, deterministic=True, max_model_len=128, kv_cache_tokens=256)

    def work(seed):
        params = SamplingParams(max_tokens=10, seed=seed, logprobs=1, repetition_penalty=1.1)
        with torch.inference_mode(seed % 2 == 0):
            return llm.generate(["x" * 9 * seed + "y", "z"], params), llm.logits([seed, 9]).tolist()

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(8)))
    assert together == list(map(work, range(8))) and has_all_pages(llm)


def test_preemption_changes_no_result(talker, device):
    params = [
        SamplingParams(max_tokens=40, seed=seed, ignore_eos=True, logprobs=2, prompt_logprobs=1) for seed in range(5)
    ]
    edit_json(talker / "config.json", sliding_window=None)
    results = []
    for tokens in 64, 1024:
        llm = LLM(talker, device=device, deterministic=True, max_model_len=64, kv_cache_tokens=tokens)
        results.append(llm.generate([f"prompt {number}" for number in range(5)], params))
        assert (llm.stats.preemptions > 0) == (tokens == 64)
    assert results[0] == results[1]


def test_a_released_llm_needs_no_garbage_collector(talker):
    gc.disable()
    try:
        llm = LLM(talker, device="cpu", kv_cache_tokens=64)
        llm.generate("a", GREEDY)
        decoder = weakref.ref(llm._engine._core.worker._decoder)
        del llm
        assert decoder() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_a_released_llm_frees_its_gpu_memory(talker):
    edit_json(talker / "config.json", sliding_window=None)

    def use():
        llm = LLM(talker, device="cuda", kv_cache_tokens=1 << 22)
        llm.generate(["a", "b"], GREEDY)
        return torch.cuda.memory_reserved()

    use()  # a process keeps some scratch memory for its plans
    gc.collect()
    before = torch.cuda.memory_allocated()
    reserved = use()
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.memory_reserved() < reserved - (1 << 30)


@pytest.mark.gpu
def test_a_cache_that_does_not_fit_is_refused(talker):
    edit_json(talker / "config.json", sliding_window=None)
    with pytest.raises(ValueError, match="memory for the KV cache.*kv_cache_tokens"):
        LLM(talker, device="cuda", kv_cache_tokens=2**31 - 16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "prompt_tokens, answer_tokens, share, must_preempt",
    [(200, 100, 10, False), (20, 280, 30, True)],  # only long answers outgrow the pages that admission keeps spare
)
def test_2000_mixed_requests_in_a_small_cache_with_flat_memory(
    talker, prompt_tokens, answer_tokens, share, must_preempt
):
    rng = random.Random(0)
    policies = [{"temperature": 0}, {}, {"top_k": 20}, {"top_p": 0.8}, {"min_p": 0.1, "logprobs": 3}]
    policies += [{"repetition_penalty": 1.2}, {"frequency_penalty": 0.5, "prompt_logprobs": 0}]
    prompts = [rng.choices(range(3, 240), k=rng.randint(1, prompt_tokens)) for _ in range(2000)]
    params = [
        SamplingParams(max_tokens=rng.randint(1, answer_tokens), ignore_eos=True, **rng.choice(policies))
        for _ in prompts
    ]
    asked = sum(len(prompt) + policy.max_tokens for prompt, policy in zip(prompts, params, strict=True))
    edit_json(talker / "config.json", sliding_window=None)
    llm = LLM(talker, device="cuda", kv_cache_tokens=asked // share, max_model_len=300)
    used = []
    for _ in range(3):
        results = llm.generate(prompts, params)
        assert [len(result.token_ids) for result in results] == [policy.max_tokens for policy in params]
        assert has_all_pages(llm)
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert llm.stats.preemptions or not must_preempt
    # The allocator counts a few uploads until it next looks at their events, and reserves in blocks of 20 MiB.
    assert used[2][0] - used[0][0] < 1 << 20 and used[2][1] - used[0][1] <= 20 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1000])
def test_a_prompt_of_32000_tokens_in_small_and_large_chunks(tmp_path, window):
    folder = talking(tmp_path / "long")
    edit_json(folder / "config.json", max_position_embeddings=32768, sliding_window=window)
    prompt = torch.randint(256, (32000,)).tolist()
    small, large = (
        LLM(folder, device="cuda", max_num_batched_tokens=rows, kv_cache_tokens=32768).logits(prompt)[-1]
        for rows in (512, 8192)
    )
    assert (small - large).norm() / large.norm() < 0.022  # twice what BF16 costs this checkpoint in transformers
