import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from engine_support import talking

from mirgemm.profiling.results import Machine, Results
from mirgemm.profiling.whole_model import command, driver, traffic
from mirgemm.profiling.whole_model.limits import kv_bytes, limit
from mirgemm.profiling.whole_model.perplexity import score
from mirgemm.profiling.whole_model.subject import open_subject
from mirgemm.profiling.workloads import TRAFFIC, Workload

FP8 = ["--activations", "fp8", "--kv-cache-dtype", "fp8"]


@pytest.mark.parametrize("model", ["llama-bf16", "llama-bf16/config.json:int4", "gptoss-mxfp4/config.json"])
def test_rates_memory_and_timelines(profile, checkpoints, device, tmp_path, model):
    options = "--workloads", "decode:2x5", "prefill:2x9", "--steady", "--timeline", "--repeats", 1, "--device", device
    assert profile("model", checkpoints / model, *options, "--json", tmp_path / "a.json")[0] == 0
    (run,) = Results.read(tmp_path / "a.json").models
    assert [rate.workload for rate in run.rates] == ["decode:2x5", "prefill:2x9"]
    assert all(rate.tokens_per_second > 0 for rate in run.rates)
    assert run.memory.weight_bytes == pytest.approx(run.memory.checkpoint_bytes, rel=0.3)
    assert [bool(timeline.charges) for timeline in run.timelines] == [True, True]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8", "bf16"])
def test_random_weights_go_through_the_readers_and_keep_the_logits_near_one(checkpoints, format):
    llm = open_subject(f"{checkpoints}/qwen3moe-bf16/config.json:{format}", 1, False).load(torch.device("cpu"))
    assert format in llm.formats and 0.7 < llm.logits([1, 2, 3]).std() < 1.4


def test_the_limits_follow_from_the_published_sizes():
    card, llama = Machine("H100", "", None, 3.1e12, 790e12), open_subject("llama-3.1-8b:nvfp4", None, False)
    weights, head, kv = 32 * 218_103_808, 128_256 * 4096, 32 * 4096 * 624
    assert limit(llama, Workload.parse("decode"), 624, card) == pytest.approx(
        3.1e12 / (weights * 9 / 16 + 2 * head + kv)
    )
    assert limit(llama, Workload.parse("prefill"), 0, card) == pytest.approx(54_500, rel=0.01)


def test_a_hybrids_limit_counts_its_states_and_only_its_attention_layers_keys():
    card, qwen = Machine("H100", "", None, 3.1e12, 790e12), open_subject("qwen3.6-27b:int4", None, False)
    step_bytes = [3.1e12 * batch / limit(qwen, Workload("decode", batch, 512), 624, card) for batch in (1, 2)]
    states, kv = 48 * (48 * 128 * 128 * 4 + 4 * 10_240 * 2), 16 * 4096 * 624
    assert step_bytes[1] - step_bytes[0] == pytest.approx(2 * states + kv)


def test_fp8_halves_the_limits_of_the_cache_and_of_the_projections():
    card, plain = Machine("H100", "", None, 3.1e12, 790e12), open_subject("llama-3.1-8b:nvfp4", None, False)
    fp8 = replace(plain, options=replace(plain.options, activations="fp8", kv_cache_dtype="fp8"))
    assert kv_bytes(plain, 1, 100) == 2 * kv_bytes(fp8, 1, 100) == 100 * 128 << 10
    seconds = [1 / limit(each, Workload.parse("prefill"), 0, card) for each in (plain, fp8)]
    assert seconds[0] - seconds[1] == pytest.approx(32 * 218_103_808 / 790e12)


@pytest.mark.parametrize("flags", [[], FP8], ids=["bf16", "fp8"])
def test_a_deterministic_request_has_one_result_in_any_company(profile, checkpoints, device, flags):
    options = "--runs", 3, "--prompt", 34, "--batch", 6, "--deterministic", "--device", device, *flags
    status, output, _ = profile("company", checkpoints / "gptoss-mxfp4", *options)
    assert status == 0 and "1 with a cache hit. Different results: 1 in logprobs, 1 in tokens" in output


def test_update_times_each_call_and_checks_the_results(profile, checkpoints, device):
    status, output, _ = profile("update", f"{checkpoints / 'qwen2-bf16' / 'config.json'}:nvfp4", "--device", device)
    assert status == 0 and "in nvfp4" in output and "sleep(2)" in output


def test_startup_times_a_new_process(profile, checkpoints, tmp_path):
    status, output, _ = profile("startup", checkpoints / "llama-bf16", "--device", "cpu")
    assert status == 0 and "with an empty cache" in output and "with a full cache" in output
    status, _, errors = profile("startup", tmp_path, "--device", "cpu")
    assert status == 1 and "did not start" in errors


def test_perplexity_of_each_format(profile, tmp_path):
    model, text = talking(tmp_path / "model"), tmp_path / "text.txt"
    text.write_text("A river carries sand to the sea. " * 3)
    status, output, _ = profile("perplexity", model, "--text", text, "--windows", 2, "--window-tokens", 9)
    rows = [line.split() for line in output.splitlines()[2:]]
    assert status == 0 and [row[0] for row in rows] == ["bf16", "nvfp4", "mxfp4", "int4", "fp8"]
    assert all(float(figure) > 1 for row in rows for figure in row[1:])
    assert "expected 8 windows" in profile("perplexity", model, "--text", text)[2]
    packed = talking(tmp_path / "packed", "llama-nvfp4a16-ct")
    status, output, _ = profile("perplexity", packed, "--text", text, "--windows", 1, "--window-tokens", 9)
    assert status == 0 and [line.split()[0] for line in output.splitlines()[2:]] == ["nvfp4"]


def test_perplexity_with_each_option_against_a_reference(profile, checkpoints, tmp_path):
    model, text = talking(tmp_path / "model"), tmp_path / "text.txt"
    text.write_text("A river carries sand to the sea. " * 9)
    windows = "--text", text, "--windows", 1, "--window-tokens", 24

    def rows(*arguments):
        status, output, _ = profile("perplexity", *arguments, *windows)
        assert status == 0
        return {line[:30].strip(): line[30:].split() for line in output.splitlines()[2:]}

    table = rows(f"{model}:fp8", *FP8)
    reference, *labels = table
    assert reference == "reference, bf16"
    assert labels == ["fp8", "fp8, fp8 inputs", "fp8, fp8 cache", "fp8, fp8 inputs, fp8 cache"]
    divergences = [float(table[label][-2]) for label in labels]
    assert len(set(divergences)) == 4 and 0 < divergences[0] < divergences[3]
    assert rows(model, "--reference", model)["bf16"] == [*table[reference], "0.0000", "100.0%"]
    assert "no tokenizer" in profile("perplexity", model, "--reference", checkpoints / "llama-bf16", *windows)[2]


def test_the_divergence_is_from_the_reference():
    model, reference = torch.tensor([[0.5, 0.25, 0.25]]).log(), torch.tensor([[0.1, 0.8, 0.1]]).log()
    expected = math.log(4), 0.1 * math.log(0.2) + 0.8 * math.log(3.2) + 0.1 * math.log(0.4), 0
    assert [float(each) for each in score(model, reference, [0, 2])] == pytest.approx(expected)


def test_named_workloads_are_measured_saved_and_compared(profile, checkpoints, device, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "Traffic", partial(command.Traffic, shrink=200))
    names, file = [name for name in TRAFFIC if not name.startswith("b")], tmp_path / "a.json"
    options = "--workloads", *names, "--layers", 1, "--device", device, "--json", file
    assert profile("model", checkpoints / "llama-bf16/config.json", *options)[0] == 0
    (run,) = Results.read(file).models
    assert sorted(figure.workload for figure in run.figures) == sorted(names)
    assert all(figure.value > 0 for figure in run.figures)
    assert "first_ms (ms)" in profile("compare", file, file)[1]


def test_a_workload_that_does_not_fit_gets_no_figure_and_costs_no_other(profile, checkpoints, tmp_path, monkeypatch):
    """The prompts of 1k_1k fit, but not its answers."""
    monkeypatch.setattr(command, "Traffic", partial(command.Traffic, shrink=100))
    options = "--workloads", "prefill_32k", "first_ms", "1k_1k", "--kv-cache-tokens", 16, "--json", tmp_path / "a.json"
    status, _, errors = profile("model", checkpoints / "llama-bf16", *options, "--device", "cpu")
    assert status == 1 and "1k_1k: it needs 20 positions, and the engine has 16" in errors
    assert [figure.workload for figure in Results.read(tmp_path / "a.json").models[0].figures] == ["first_ms"]


@pytest.mark.parametrize("batch", [1, 64])
def test_a_decode_rate_leaves_out_the_prefill_and_what_only_the_first_call_costs(batch, monkeypatch):
    """By a clock on which a step takes 2 seconds."""
    now = [0]

    def generate(prompts, params, use_tqdm):
        now[0] += (7 if now[0] else 100) + 2 * (params[0] if isinstance(params, list) else params).max_tokens

    for module in driver, traffic:
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    llm, workload = Mock(generate=generate, max_model_len=1000, peak_loading_bytes=None), Workload("decode", batch, 512)
    subject = Mock(**{"load.return_value": llm, "checkpoint.description.vocab_size": 9})
    assert driver.Driver(subject, [workload], torch.device("cpu")).decode_seconds(workload, repeats=1) == 2
    now[0] = 0
    assert traffic.Traffic(llm, 9).measure(f"b{batch}").value == batch / 2


def test_no_decode_step_is_left_to_run_into_the_next_timing(checkpoints):
    workload, subject = Workload("decode", 2, 5), open_subject(str(checkpoints / "llama-bf16"), None, False)
    with closing(driver.Driver(subject, [workload], torch.device("cpu"))) as each:
        with each.decoding(workload) as step:
            step()
        assert each.llm.stats.running == 0


@pytest.mark.parametrize("flag", [("--method", "eagle"), ("--drafter", "x"), ("--accepted", 9)], ids=str)
def test_speculation_refuses_a_bad_flag_before_it_times_anything(profile, checkpoints, flag):
    status, output, errors = profile("speculation", checkpoints / "llama-bf16", *flag, "--device", "cpu")
    assert (status, output) == (1, "") and str(flag[1]) in errors


@pytest.mark.parametrize(("model", "method"), [("llama-bf16", "dflash"), ("qwen35moe-nvfp4a16-ct", "mtp")])
def test_speculation_with_random_drafters_and_forced_acceptance(profile, checkpoints, device, model, method):
    options = "--method", method, "--drafts", 2, "--accepted", 3, "--batches", 1, "--prompt", 4, "--device", device
    steps = "--steps", 1 if device == "cpu" else 8
    status, output, _ = profile("speculation", checkpoints / model / "config.json:bf16", *options, *steps)
    assert status == 0 and [line.split()[1] for line in output.splitlines()[2:]] == ["no", "1,", "3"]
