"""A wrong drafter would still give right text, so each one's logits are compared with a reference, round by round."""

import json
import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from drafter_support import BLOCK, DRAFTERS, PROMPT, RECORDED, ROUNDS, TARGET, write_drafter
from engine_support import has_all_pages
from family_support import reference_model, save
from launch_support import recording
from model_support import error
from safetensors.torch import load_file, save_file

from cutlass_plans.runtime import TritonKernel
from mirgemm import LLM, CheckpointError, SamplingParams
from mirgemm.binaries import kernels_of
from mirgemm.engine.speculation import trial
from mirgemm.engine.speculation.drafting import Drafting
from mirgemm.engine.speculation.spec import SpeculationSpec
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.drafters import load_drafter
from mirgemm.model.loading import Options, load, resolve
from mirgemm.speculative_config import SpeculativeConfig


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    """A hybrid whose MTP layer is its attention layer with reversed matrices, and that head's tensors."""
    save("qwen3_5_moe", folder := tmp_path_factory.mktemp("mtp"))
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    head = {name.replace("model.layers.1.", "mtp.layers.0."): x for name, x in tensors.items() if ".layers.1." in name}
    head = {name: x.flip(0) if "self_attn" in name else x.clone() for name, x in head.items()}
    head["mtp.fc.weight"] = torch.randn(128, 256, generator=generator) / 16
    for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        head[f"mtp.{name}.weight"] = torch.randn(128, generator=generator) / 4
    head = {name: x.bfloat16().float() for name, x in head.items()}
    save_file(tensors | head, folder / "model.safetensors")
    return folder, head


@pytest.fixture
def passes(monkeypatch):
    """For each pass of a drafter: the positions that it drew, its logits, and its drafts."""
    seen, draw = [], Drafting._draw

    def watched(drafting, draft, sampled):
        draw(drafting, draft, sampled)
        positions = (drafting._buffers.positions[: len(draft.policies)] + drafting._drafter.lookahead).tolist()
        seen.append((positions, *(x[: len(positions)].to("cpu", copy=True) for x in (drafting._logits, sampled))))

    monkeypatch.setattr(Drafting, "_draw", watched)
    return seen


@pytest.mark.parametrize("name", DRAFTERS)
def test_dflash_gives_its_authors_drafts(name, device, tmp_path, passes):
    answer, logits, drafts = (load_file(RECORDED)[f"{name}.{part}"] for part in ("answer", "logits", "drafts"))

    def dictate(generated, logits):
        return logits.where(torch.arange(len(logits), device=device) == answer[len(generated) % len(answer)], -math.inf)

    config = {"method": "dflash", "model": write_drafter(name, tmp_path), "adaptive": False}
    llm = LLM(TARGET, device=device, kv_cache_tokens=256, max_num_batched_tokens=13, speculative_config=config)
    llm.generate(PROMPT, SamplingParams(max_tokens=len(answer) + BLOCK, temperature=0, logits_processors=[dictate]))
    got_logits, got_drafts = (torch.stack([each[part][1:] for each in passes[:ROUNDS]]) for part in (1, 2))
    assert error(got_logits.nan_to_num(neginf=0), logits.nan_to_num(neginf=0)) < 0.02
    clear = drafts >= 0
    assert clear.sum() >= 10 and torch.equal(got_drafts[clear].long(), drafts[clear])
    assert 3 <= llm.stats.accepted_tokens < llm.stats.drafted_tokens


def test_a_block_is_the_same_whether_or_not_the_host_waits_for_each_round(device, tmp_path, passes):
    config = {"method": "dflash", "model": write_drafter("dflash", tmp_path), "adaptive": False}
    llm = LLM(TARGET, device=device, kv_cache_tokens=256, enable_prefix_caching=False, speculative_config=config)
    params, runs = SamplingParams(max_tokens=30, temperature=30, seed=0, ignore_eos=True), []
    for processors in [], [lambda _, logits: logits]:
        passes.clear()
        llm.generate(PROMPT, replace(params, logits_processors=processors))
        runs.append([(positions, logits[1:].tolist(), drafts[1:].tolist()) for positions, logits, drafts in passes[:4]])
    assert runs[0] == runs[1] and len({b[0][0] - a[0][0] for a, b in pairwise(runs[0])}) > 1


@torch.no_grad()
def mtp_logits(head, tokens, drafts):
    """With transformers' layer, and no cache: the logits for each draft that follows `tokens`."""
    model = reference_model("qwen3_5_moe")
    layer = type(model.model.layers[1])(model.config, 1)
    own = {name: head.get(f"mtp.layers.0.{name}", x) for name, x in model.model.layers[1].state_dict().items()}
    layer.load_state_dict(own)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, [128], 1 + head[f"mtp.{name}.weight"], model.config.rms_norm_eps)

    hidden, logits = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state, []
    for depth in range(len(drafts)):
        embedded = model.model.embed_tokens(torch.tensor([tokens[1:] + drafts[:depth]]))
        x = torch.cat([norm(embedded, "pre_fc_norm_embedding"), norm(hidden, "pre_fc_norm_hidden")], -1)
        x, positions = x @ head["mtp.fc.weight"].T, torch.arange(x.shape[1]).expand(3, 1, -1)
        mask = torch.full((1, 1, x.shape[1], x.shape[1]), -math.inf).triu(1)
        last = norm(layer(x, position_embeddings=model.model.rotary_emb(x, positions), attention_mask=mask), "norm")
        hidden = torch.cat([hidden, last[:, -1:]], 1)
        logits.append(model.lm_head(last[0, -1]))
    return torch.stack(logits)


def test_mtp_matches_transformers_layer(with_mtp, device, passes):
    folder, head = with_mtp
    config = {"method": "mtp", "adaptive": False}
    llm = LLM(folder, device=device, kv_cache_tokens=256, max_num_batched_tokens=13, speculative_config=config)
    (result,) = llm.generate(PROMPT, SamplingParams(max_tokens=26, temperature=3, seed=0, ignore_eos=True))
    errors = []
    for positions, logits, drafts in (zip(*passes[first : first + 3], strict=True) for first in range(0, 15, 3)):
        tokens = (PROMPT + result.token_ids)[: positions[0][0]]
        errors += map(error, torch.cat(logits), mtp_logits(head, tokens, torch.cat(drafts).tolist()))
    # Rounding may swap the last of a row's experts, which moves that row more.
    assert sorted(errors)[-3] < 0.04 and max(errors) < 0.2
    assert 3 <= llm.stats.accepted_tokens < llm.stats.drafted_tokens


@pytest.mark.parametrize("name", ["mtp", "mtp of a quantized model", "dflash2", "speculators"])
def test_no_bit_changes_with_drafts_that_are_right_wrong_or_mixed(name, with_mtp, device, tmp_path):
    """A random drafter is wrong when greedy, and shares all that matters, the noise, at a great temperature."""
    folder, config = with_mtp[0], {"method": "mtp"}
    if "mtp" not in name:
        wide = {"selector_top_k": 32} if name == "dflash2" else {}
        folder, config = TARGET, {"method": "dflash", "model": write_drafter(name, tmp_path, **wide)}
    policies = {"temperature": 0}, {"temperature": 1e6, "n": 2}, {"temperature": 4, "top_k": 9, "presence_penalty": 1}
    few = {"logit_bias": dict.fromkeys(range(1, 128, 2), 3e6)} if name == "speculators" else {}
    params = [SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=1, **each, **few) for each in policies]
    prompts = [[*PROMPT[:12], row] for row in range(3)]
    options = {
        "device": device,
        "deterministic": True,
        "max_model_len": 48,
        "quantize": "nvfp4" if "quantized" in name else None,
    }
    options |= {"kv_cache_dtype": "fp8" if name == "dflash2" else "auto"}
    expected = LLM(folder, kv_cache_tokens=512, **options).generate(prompts, params)
    config |= {"adaptive": False, "quantization": "nvfp4" if name in ("mtp", "speculators") else None}
    llm = LLM(folder, kv_cache_tokens=80, max_num_batched_tokens=30, speculative_config=config, **options)
    core = llm._engine._core
    core.worker.shapes = core.speculator._shapes = replace(core.worker.shapes, graphs=True)  # pads on the CPU too
    assert llm.generate(prompts, params) == expected
    stats = llm.stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.preemptions and has_all_pages(llm)
    if name == "mtp":
        llm.sleep()
        llm.wake_up()
        assert llm.generate(prompts[1], params[1]) == expected[1:2]
        assert llm.stats.accepted_tokens - stats.accepted_tokens == llm.stats.drafted_tokens - stats.drafted_tokens > 0


@pytest.mark.parametrize("name", ["mtp", "dflash2"])
def test_the_kernels_that_the_trial_launches_are_listed(name, with_mtp, tmp_path, monkeypatch):
    folder, config = with_mtp[0], SpeculativeConfig(method="mtp")
    if name != "mtp":
        folder, config = TARGET, SpeculativeConfig(method="dflash", model=write_drafter(name, tmp_path))
    spec, on_gpu = (resolve(Checkpoint.open(folder), Options(), arch) for arch in (None, "sm_90a"))
    decoder, drafter = (
        load(spec, "cpu"),
        load_drafter(SpeculationSpec.resolve(config, spec).drafter, torch.device("cpu")),
    )
    with recording(monkeypatch, "sm_90a") as launched:
        trial.exercise(decoder, drafter)
    listed = kernels_of(on_gpu, "sm_90a", SpeculationSpec.resolve(config, on_gpu))
    launched = {kernel for each in launched for kernel in each if isinstance(kernel, TritonKernel)}
    assert launched <= set(listed)
    if name == "dflash2":  # it has all the kernels that are new
        assert {kernel.name.rpartition("_")[0] for kernel in launched} >= {"copy_rows", "convolve_block", "select"}


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"hidden_size": 64}, {}, "The drafter .*hidden_size is 64; expected the target's"),
        ({"vocab_size": 999}, {}, "vocab_size is 999; expected the target's"),
        ({"num_target_layers": 36}, {}, "num_target_layers is 36; expected the target's, 2"),
        ({"dflash_config": {"target_layer_ids": [0, 5]}}, {}, r"target_layer_ids is \[0, 5\]; expected layers"),
        ({"dflash_config": {"target_layer_ids": [0], "mask_token_id": 3}}, {}, "The drafter .*The tensor fc.weight is"),
        ({}, {"num_speculative_tokens": BLOCK}, "num_speculative_tokens is 6; expected at most 5"),
        ({}, {"quantization": "fp3"}, "'fp3'"),
        ({}, {"model": TARGET}, "expected the config of a DFlash drafter"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(tmp_path, changes, config, message):
    config = {"method": "dflash", "model": write_drafter("dflash", tmp_path, **changes), **config}
    with pytest.raises((ValueError, CheckpointError), match=message):
        LLM(TARGET, device="cpu", speculative_config=config)


@pytest.mark.parametrize("activations", ["auto", "bf16"])
def test_a_w4a4_drafter_on_blackwell_keeps_bf16_inputs_if_they_are_asked_for(activations, checkpoints, tmp_path):
    w4a4 = json.loads((checkpoints / "qwen3-nvfp4-ct" / "config.json").read_text())["quantization_config"]
    folder = write_drafter("dflash", tmp_path / "drafter", quantization_config=w4a4)
    (folder / "model.safetensors").unlink()  # so that the config says how it is stored
    target = resolve(Checkpoint.open(TARGET), Options(activations=activations), "sm_100a")
    drafter = SpeculationSpec.resolve(SpeculativeConfig(method="dflash", model=folder), target).drafter
    has_fp4_inputs = any(drafter.schemes.in_memory(first).fp4_inputs for first, *_ in drafter.projections)
    assert has_fp4_inputs == (activations == "auto")


def test_check_tells_of_the_drafter_or_that_the_head_was_left_out(with_mtp, checkpoints, command):
    status, out, _ = command("check", with_mtp[0], "--speculative-config", '{"method": "mtp", "quantization": "int4"}')
    assert status == 0 and "up to 3 a round by mtp" in out and "copy_rows" in out
    status, out, _ = command("check", with_mtp[0], "--quantize", "int4", "--speculative-config", '{"method": "mtp"}')
    assert status == 0 and " in bf16+int4" in out  # only its copy of the head is quantized
    status, _, err = command(
        "check", checkpoints / "qwen35moe-nvfp4a16-ct", "--speculative-config", '{"method": "mtp"}'
    )
    assert status and "saved without them" in err


@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_check_needs_no_weights_of_a_drafter_but_running_does(tmp_path, command, quantization):
    write_drafter("dflash", tmp_path)
    config = {"method": "dflash", "model": str(tmp_path), "quantization": quantization}
    assert "It loads" in command("check", TARGET, "--speculative-config", json.dumps(config))[1]
    (tmp_path / "model.safetensors").unlink()
    status, out, _ = command("check", TARGET, "--speculative-config", json.dumps(config))
    assert status == 0 and "apart from the drafter's" in out
    with pytest.raises(CheckpointError, match="has neither"):
        LLM(TARGET, device="cpu", speculative_config=config)
