"""`mirgemm precompile` and `mirgemm plans`. Without a GPU, a stand-in takes the compilers' place."""

import json
import os
import shutil
import subprocess
import sys

import family_support
import pytest
import torch
from engine_support import ROOT

from cutlass_plans.gemm import gemm_kernels
from cutlass_plans.runtime import Bundle, store
from cutlass_plans.runtime.kernel import Binary
from cutlass_plans.weights import Encoding
from mirgemm import driver
from mirgemm.binaries import Checkpoint, Options, all_kernels


@pytest.fixture
def precompile(command, checkpoints, tmp_path, monkeypatch):
    def stand_in(kernels, jobs=None):
        return {kernel: Binary(kernel.name.encode() * 9, kernel.name, 32, 0, 8, 0) for kernel in kernels}

    monkeypatch.setattr(store, "_from_cache", stand_in)
    monkeypatch.setattr(store, "_fetched", {})

    def run(name, *options):
        (tmp_path / name).mkdir(exist_ok=True)
        shutil.copyfile(checkpoints / name / "config.json", tmp_path / name / "config.json")
        status, out, errors = command("precompile", tmp_path / name, "--out", tmp_path / "bundle", *options)
        assert status == 0, errors
        return int(out.split()[-3]), errors

    return run


def run_without_compilers(script, **environment):
    """The last line that `script` prints, in a process that can neither import a compiler nor start one."""
    guard = """
import subprocess, sys
import torch
for name in "triton", "torch._dynamo", "cutlass_library", "transformers":
    assert sys.modules.setdefault(name, None) is None, name
subprocess.run = None
"""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.check_output([sys.executable, "-c", guard + script], cwd=ROOT, env=environment, text=True)


def test_a_second_run_or_model_adds_only_what_is_missing(precompile):
    first, _ = precompile("llama-bf16", "--arch", "sm_90a")
    assert first > 7 and precompile("llama-bf16", "--arch", "90")[0] == 0
    gemms_and_quantizer = len(gemm_kernels(Encoding("nvfp4"), "sm_90a")) + 1
    assert precompile("llama-bf16", "--arch", "sm_90a", "--quantize", "nvfp4")[0] == gemms_and_quantizer
    assert precompile("gptoss-mxfp4", "--arch", "sm_90a")[0] > 0


def test_several_targets_and_the_word_on_blackwell(precompile, tmp_path):
    _, errors = precompile("qwen3-nvfp4-ct", "--arch", "sm_100a", "--arch", "sm_120a", "sm_90a")
    records = json.loads((tmp_path / "bundle/mirgemm-bundle.json").read_text())["kernels"]
    assert {key.partition("/")[0] for key in records} == {"sm_90a", "sm_100a", "sm_120a"} and "never run" in errors


def test_an_unknown_target(command, talker, tmp_path):
    status, _, errors = command("precompile", talker, "--arch", "sm_80", "--out", tmp_path / "bundle")
    assert status == 1 and "sm_90a" in errors and not (tmp_path / "bundle").exists()


def test_list_verify_mend_and_clear(precompile, command, tmp_path):
    count, bundle = precompile("llama-bf16", "--arch", "sm_90a")[0], tmp_path / "bundle"
    assert f"{count} binaries" in command("plans", "list", bundle)[1] and command("plans", "verify", bundle)[0] == 0
    for file in max(bundle.iterdir(), key=os.path.getsize), max(bundle.glob("*.cubin"), key=os.path.getsize):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
        status, _, errors = command("plans", "verify", bundle)
        assert status == 1 and file.name in errors
        assert precompile("llama-bf16", "--arch", "sm_90a")[0] and command("plans", "verify", bundle)[0] == 0
    (bundle / "notes.txt").touch()
    assert command("plans", "clear", bundle)[0] == 0 and os.listdir(bundle) == ["notes.txt"]


def test_a_bundle_from_the_configs_serves_the_checkpoint_without_a_compiler(precompile, checkpoints, tmp_path):
    names = "gptoss-mxfp4", "qwen3-nvfp4-ct", "llama-gptq-actorder"
    for name in names:
        precompile(name, "--arch", "sm_90a")
    script = f"""
import mirgemm.llm
from cutlass_plans.runtime.launch import preload
from mirgemm.binaries import Checkpoint, Options, all_kernels
for folder in {[str(checkpoints / name) for name in names]}:
    preload(all_kernels(Checkpoint.open(folder), Options(), "sm_90a"))
print("loaded")
"""
    assert (
        run_without_compilers(script, MIRGEMM_PLANS=tmp_path / "bundle", MIRGEMM_CACHE_DIR=tmp_path / "c") == "loaded\n"
    )
    assert not (tmp_path / "c").exists()


def test_start_up_reads_each_binary_of_a_bundle_once(precompile, checkpoints, tmp_path, monkeypatch):
    count, read, read_record = precompile("llama-bf16", "--arch", "sm_90a")[0], [], Bundle.read_record
    monkeypatch.setattr(Bundle, "read_record", lambda bundle, key: read.append(key) or read_record(bundle, key))
    monkeypatch.setattr(driver, "try_gemms", lambda kernels, _: [store.fetch(kernel) for kernel in kernels])
    kernels = all_kernels(Checkpoint.open(checkpoints / "llama-bf16"), Options(), "sm_90a")
    with store.using_bundle(tmp_path / "bundle"):
        driver._start_preloading(kernels, torch.device("cuda", 0))()
    assert len(read) == len(set(read)) == count


@pytest.mark.gpu
def test_generating_from_a_bundle(command, checkpoints, tmp_path):
    from cutlass_plans.runtime.launch import device_arch

    model, bundle = checkpoints / "gptoss-mxfp4", tmp_path / "bundle"
    assert command("precompile", model, "--arch", device_arch(0), "--out", bundle)[0] == 0
    script = f"""
from mirgemm import LLM, SamplingParams
llm = LLM({str(model)!r}, device="cuda", plans={str(bundle)!r}, kv_cache_tokens=1 << 16, enable_prefix_caching=False)
params = SamplingParams(max_tokens=3, ignore_eos=True, top_p=0.9, logprobs=1, repetition_penalty=1.1)
cases = [(1, length) for length in (1, 9, 17, 40, 100, 300, 1000, 4000)] + [(8, 5), (20, 50), (64, 200)]
print(sum(len(each.token_ids) for rows, length in cases for each in llm.generate([[5] * length] * rows, params)))
"""
    assert run_without_compilers(script, MIRGEMM_CACHE_DIR=tmp_path / "cache", PATH="") == "300\n"
    assert not (tmp_path / "cache").exists()
    status, _, errors = command("generate", checkpoints / "llama-gptq", "a", "--plans", bundle)
    assert status == 1 and "is missing" in errors and "mirgemm precompile" in errors


@pytest.mark.gpu
def test_every_newer_family_runs_from_the_bundle_of_its_config(command, tmp_path):
    from cutlass_plans.runtime.launch import device_arch

    bundle, models = tmp_path / "bundle", [tmp_path / family for family in family_support.FAMILIES]
    for model in models:
        family_support.save(model.name, model)
        shutil.copy(model / "config.json", tmp_path)
        assert command("precompile", tmp_path, "--arch", device_arch(0), "--out", bundle)[0] == 0
    script = f"""
from mirgemm import LLM, SamplingParams
for model in {list(map(str, models))}:
    with LLM(model, device="cuda", plans={str(bundle)!r}, kv_cache_tokens=4096) as llm:
        results = llm.generate([[5], [6] * 20, [7] * 200], SamplingParams(max_tokens=3, ignore_eos=True))
        print(sum(len(each.token_ids) for each in results))
"""
    assert run_without_compilers(script, MIRGEMM_CACHE_DIR=tmp_path / "cache", PATH="") == "9\n" * len(models)
    assert not (tmp_path / "cache").exists()
