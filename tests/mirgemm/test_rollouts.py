"""Updating weights, sleeping and waking, each against a fresh LLM."""

import asyncio
import math
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import family_support
import pytest
import torch
from drafter_support import TARGET, write_drafter
from engine_support import eventually
from safetensors.torch import load_file, save_file

from mirgemm import LLM, AsyncLLM, SamplingParams, load_weight
from mirgemm.engine import thread
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.export import export

LIMITS = {"max_model_len": 96, "max_num_seqs": 4, "kv_cache_tokens": 512, "deterministic": True}
PROMPT = list(range(3, 40))
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=2)
Q, K, UP, NORM = (
    f"model.layers.0.{name}.weight"
    for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj", "input_layernorm")
)


def trained(source, folder, only=None):
    """A copy of a checkpoint whose tensors have moved, and those tensors."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    tensors = load_file(source / "model.safetensors")
    names = only or [name for name in tensors if not name.endswith("layer_scalar")]
    moved = {name: tensors[name] * (1.5 + torch.randn_like(tensors[name]) / 2) for name in names}
    save_file(tensors | moved, folder / "model.safetensors")
    return moved


def outputs(llm):
    """On a GPU, generating twice replays the graphs."""
    answers = [llm.generate(PROMPT, GREEDY)[0] for _ in range(1 + (llm.device.type == "cuda"))]
    return llm.logits(PROMPT).tolist(), [(answer.token_ids, answer.logprobs) for answer in answers]


@pytest.fixture
def start(device):
    return lambda folder, **arguments: LLM(folder, device=device, **LIMITS | arguments)


@pytest.fixture
def dense(checkpoints):
    return checkpoints / "qwen2-bf16"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"quantize": f}) for name in ("qwen2", "qwen3moe", "qwen3_5_moe") for f in (None, "nvfp4")),
        ("gptoss", {"quantize": "mxfp4", "activations": "fp4"}),
        ("gemma4", {"quantize": "int4"}),
        ("llama", {"quantize": "fp8"}),
        ("gemma4", {"kv_cache_dtype": "fp8"}),  # whose scales follow the weights of its norms
        ("qwen3moe", {"quantize": "nvfp4", "activations": "fp8"}),
    ],
    ids=str,
)
def test_an_update_and_a_sleep_give_the_bits_of_a_fresh_llm(start, checkpoints, tmp_path, name, options):
    source = checkpoints / f"{name}-bf16"
    if name in family_support.FAMILIES:
        family_support.reference_model(name).save_pretrained(source := tmp_path / "old")
    tensors = trained(source, tmp_path / "new")
    llm, expected = start(source, **options), outputs(start(tmp_path / "new", **options))
    before = outputs(llm)
    llm.update_weights(iter(tensors.items()))
    assert outputs(llm) == expected != before
    llm.sleep()
    llm.wake_up()
    assert outputs(llm) == expected
    llm.sleep(level=2)
    llm.wake_up()
    for pair in load_file(source / "model.safetensors").items():  # so that every fused group comes in parts
        llm.update_weights([pair])
    assert outputs(llm) == before


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_vl_moe", "gemma4 per layer"])
def test_a_model_of_transformers_is_taken_as_it_lies_in_memory(start, tmp_path, family):
    model = family_support.reference_model(family)
    model.save_pretrained(tmp_path / "new")
    trained(tmp_path / "new", tmp_path / "old")
    llm = start(tmp_path / "old")
    llm.update_weights(model.named_parameters())
    assert torch.equal(llm.logits(PROMPT), start(tmp_path / "new").logits(PROMPT))


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_a_subset_leaves_the_rest_and_its_buffer_may_be_reused(start, dense, tmp_path, format):
    tensors = trained(dense, tmp_path / "new", [Q, K, UP, NORM, K.replace("weight", "bias")])

    def gathered():
        for name, tensor in tensors.items():
            yield name, tensor
            tensor.fill_(math.nan)

    llm = start(dense, quantize=format)
    llm.update_weights(gathered())
    assert torch.equal(llm.logits(PROMPT), start(tmp_path / "new", quantize=format).logits(PROMPT))


def test_a_checkpoint_that_was_saved_quantized_takes_bf16(start, device, dense, tmp_path):
    tensors = trained(dense, tmp_path / "new")
    export(Checkpoint.open(dense), "nvfp4", tmp_path / "saved", device=device)
    llm = start(tmp_path / "saved")
    llm.update_weights(tensors)
    assert torch.equal(llm.logits(PROMPT), start(tmp_path / "new", quantize="nvfp4").logits(PROMPT))


@pytest.mark.parametrize(
    ("name", "activations"),
    [("llama-gptq-actorder", "auto"), ("qwen2-awq", "auto"), ("qwen3-nvfp4-ct", "fp4"), ("llama-gptq-actorder", "fp8")],
)
def test_other_quantizers_layers_keep_their_order_zero_points_and_input_scale(start, checkpoints, name, activations):
    llm, weight = start(checkpoints / name, activations=activations), load_weight(checkpoints / name, UP).dequantize()
    before = llm.logits(PROMPT)
    llm.update_weights({UP: -weight})
    harm = (llm.logits(PROMPT) - before).norm()
    llm.update_weights({UP: weight})
    assert (llm.logits(PROMPT) - before).norm() < harm / 4


def test_a_drafter_outlives_a_sleep_and_follows_an_update(start, tmp_path):
    tensors, config = trained(TARGET, tmp_path / "new"), {"method": "dflash", "adaptive": False}
    config["model"], params = write_drafter("dflash2", tmp_path / "drafter"), replace(GREEDY, max_tokens=6)
    llm, fresh = (start(folder, speculative_config=config) for folder in (TARGET, tmp_path / "new"))
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(tensors)
    assert llm.generate(PROMPT, params) == fresh.generate(PROMPT, params) and llm.stats.drafted_tokens


def test_a_refused_list_changes_nothing_and_a_refused_stream_stops_generation(start, dense):
    llm, tensors = start(dense), load_file(dense / "model.safetensors")
    before, good = outputs(llm), (UP, tensors[UP] * 2)
    for bad, message in [
        ((Q.replace("q_proj", "query"), tensors[Q]), r"no weight '.*query.weight'; the nearest name"),
        ((f"{Q}_scale", tensors[Q]), "no weight"),
        ((Q, tensors[Q][1:]), rf"{Q} has the shape .*; expected"),
        ((Q, tensors[Q].int()), f"{Q} is torch.int32"),
        ((Q, tensors[Q] / 0), f"{Q} holds NaN"),
        (tensors[Q], r"\(name, tensor\) pairs"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.update_weights([good, bad])
    assert outputs(llm) == before

    with pytest.raises(ValueError, match="has the shape"):
        llm.update_weights(iter([good, (Q, tensors[Q][1:])]))
    llm.update_weights({Q: tensors[Q]})
    with pytest.raises(RuntimeError, match=f"half updated.*{UP}"):
        llm.generate(PROMPT, GREEDY)
    llm.update_weights({UP: tensors[UP]})
    assert outputs(llm) == before
    with pytest.raises(RuntimeError, match="cannot call the LLM that is being updated"):
        llm.update_weights((UP, llm.logits(PROMPT)) for _ in range(1))


def test_a_sleeping_llm_says_what_it_needs(start, dense):
    llm, tensors = start(dense, quantize="nvfp4"), load_file(dense / "model.safetensors")
    before, worker = outputs(llm), llm._engine._core.worker
    llm.sleep()
    llm.sleep(level=2)
    packed = worker._decoder.layers[0].feed_forward.gate_up.gemms[0].weight
    assert llm.is_sleeping and not any(t.untyped_storage().nbytes() for t in (packed.codes, *worker.scratch))
    with pytest.raises(RuntimeError, match="asleep"):
        llm.update_weights(tensors)
    llm.wake_up(tags=["weights"])
    llm.update_weights({name: tensor for name, tensor in tensors.items() if name != K})
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate(PROMPT, GREEDY)
    llm.wake_up(tags=["kv_cache"])
    with pytest.raises(RuntimeError, match=f"given 1 of its tensors, such as {K}"):
        llm.generate(PROMPT, GREEDY)
    llm.update_weights({K: tensors[K]})
    assert not llm.is_sleeping and outputs(llm) == before
    for call in (lambda: llm.sleep(3), lambda: llm.wake_up(["cache"])):
        with pytest.raises(ValueError, match="must be"):
            call()
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        llm.sleep()


def test_an_update_comes_between_earlier_and_later_requests(start, device, dense, tmp_path):
    tensors = trained(dense, tmp_path / "new")
    old, new = (start(folder).generate(PROMPT, GREEDY)[0] for folder in (dense, tmp_path / "new"))
    running, go = threading.Event(), threading.Event()
    held = replace(GREEDY, logits_processors=[lambda _, logits: running.set() or (go.wait() and logits)])

    async def main():
        async with AsyncLLM(dense, device=device, **LIMITS) as llm:
            tasks = [asyncio.create_task(llm.generate(PROMPT, held))]
            await asyncio.to_thread(running.wait)
            for call in (llm.update_weights(tensors), llm.generate(PROMPT, GREEDY), llm.generate(PROMPT, GREEDY)):
                tasks.append(asyncio.create_task(call))
                assert await asyncio.to_thread(eventually, lambda: llm._engine._inbox.qsize() == len(tasks) - 1)
            tasks.pop().cancel()
            go.set()
            (first,), _, (second,) = await asyncio.gather(*tasks)
            await llm.sleep()
            await llm.wake_up()
            cached = [(await llm.generate(PROMPT, GREEDY))[0].num_cached_tokens for _ in range(2)]
            assert await llm.reset_prefix_cache()
            return first, second, [*cached, (await llm.generate(PROMPT, GREEDY))[0].num_cached_tokens]

    assert asyncio.run(main()) == (old, new, [0, 32, 0])


def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(start, dense):
    llm = start(dense, logprobs_mode="processed_logprobs")
    policy = SamplingParams(max_tokens=1, temperature=0.7, top_k=3, logit_bias={5: 100.0, 6: 100.0}, logprobs=5, seed=0)
    sampled, greedy = llm.generate([PROMPT] * 2, [policy, replace(GREEDY, max_tokens=1)])
    logits = llm.logits(PROMPT)[-1].cpu()
    assert greedy.logprobs == pytest.approx([logits.log_softmax(0).max().item()], abs=1e-5)
    logits[5:7] += 100
    best = logits.topk(3)
    expected = dict(zip(best.indices.tolist(), (best.values / 0.7).log_softmax(0).tolist(), strict=True))
    finite = {token: value for token, value in sampled.top_logprobs[0].items() if value > -math.inf}
    assert finite == pytest.approx(expected, abs=1e-4)
    assert sampled.logprobs == [finite[sampled.token_ids[0]]]
    with pytest.raises(ValueError, match="logprobs_mode is 'raw_logits'"):
        start(dense, logprobs_mode="raw_logits")


def test_a_sleep_waits_for_calls_that_are_still_being_tokenized(dense):
    async def main():
        async with AsyncLLM(dense, device="cpu", **LIMITS) as llm:
            tasks = [asyncio.create_task(llm.generate(PROMPT, replace(GREEDY, max_tokens=1))) for _ in range(8)]
            await asyncio.sleep(0)
            await llm.sleep()
            return [len(result.token_ids) for (result,) in await asyncio.gather(*tasks)]

    assert asyncio.run(main()) == [1] * 8


def test_an_interrupted_pause_holds_up_no_later_request(dense, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    llm, done = LLM(dense, device="cpu", **LIMITS), threading.Event()
    slow = replace(GREEDY, max_tokens=50, logits_processors=[lambda _, logits: (done.wait(0.1), logits)[1]])
    monkeypatch.setattr(thread._Pause, "begun", SimpleNamespace(wait=interrupt, set=lambda: None))
    with llm, llm.session() as session:
        session.generate(PROMPT, slow, streamed=True)
        session.wait()
        with pytest.raises(KeyboardInterrupt):
            llm.reset_prefix_cache()
        llm.generate(PROMPT, replace(GREEDY, max_tokens=1))
        assert llm.stats.generated_tokens < 50
        done.set()
