"""The trial of the model's and the engine's kernels. That of GEMMs is in tests/cutlass_plans."""

import re
import subprocess
import sys
from dataclasses import replace

import family_support
import pytest
import torch
from launch_support import recording
from triton_interpreter import interpreted

from cutlass_plans.runtime import TritonFunction, TritonKernel, write_bundle
from cutlass_plans.runtime.bundle import add_to_bundle
from cutlass_plans.runtime.store import fetch
from mirgemm.binaries import all_kernels, engine_kernels
from mirgemm.engine.kernels import trial as engine_trial
from mirgemm.engine.kernels.filters import cutoffs
from mirgemm.model import trial as model_trial
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.kernels import decode, prefill, rows
from mirgemm.model.kernels.comparison import Mismatch, compared
from mirgemm.model.kernels.inputs import prepare
from mirgemm.model.loading import Options, load, resolve


def decoder_of(folder, **options):
    return load(resolve(Checkpoint.open(folder), Options(**options), None), "cpu")


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", ["gemma4-bf16", "gptoss-mxfp4", "qwen3_5_moe"])
def test_the_trial_launches_every_triton_kernel(name, deterministic, checkpoints, tmp_path, monkeypatch):
    folder = checkpoints / name
    if not folder.exists():
        family_support.save(name, folder := tmp_path)
    decoder = decoder_of(folder, deterministic=deterministic)
    with recording(monkeypatch, "sm_90a") as launched:
        model_trial.exercise(decoder, 132)
        engine_trial.exercise(torch.device("cpu"))
    listed = all_kernels(Checkpoint.open(folder), Options(deterministic=deterministic), "sm_90a")
    assert {kernel for kernel in listed if isinstance(kernel, TritonKernel)} <= {k for each in launched for k in each}


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_trial_launches_every_kernel_that_writes_fp8_inputs(deterministic, checkpoints, monkeypatch):
    folder, options = checkpoints / "qwen35moe-nvfp4a16-ct", {"activations": "fp8", "deterministic": deterministic}
    with recording(monkeypatch, "sm_90a") as launched:
        model_trial.exercise(decoder_of(folder, **options), 4)
    listed = resolve(Checkpoint.open(folder), Options(**options), "sm_90a").kernels
    writers = {kernel for kernel in listed if kernel.name.startswith(("prepare", "dispatch", "route_one"))}
    assert any("fp8" in kernel.name for kernel in writers) and writers <= {k for each in launched for k in each}


def test_the_engines_kernels_pass_and_each_would_be_missed(monkeypatch):
    monkeypatch.setattr(cutoffs, "kernel", cutoffs.reference)  # it is CUDA
    with interpreted(), compared():
        engine_trial.exercise(torch.device("cpu"))
    for kernel in (each for each in engine_kernels("sm_90a") if isinstance(each, TritonKernel)):
        with interpreted(), monkeypatch.context() as patch, pytest.raises(Mismatch), compared():
            run = TritonFunction._run

            def all_but_one(function, grid, arguments, *rest, run=run, kernel=kernel):
                if function != kernel.function:
                    run(function, grid, arguments, *rest)
                elif arguments[0].is_floating_point() and function.path.endswith("summarize"):
                    arguments[0].zero_()

            patch.setattr(TritonFunction, "_run", all_but_one)
            engine_trial.exercise(torch.device("cpu"))


def test_a_kernel_that_is_wrong_in_place_is_named(checkpoints, monkeypatch):
    decoder = decoder_of(checkpoints / "gemma3-bf16")
    with monkeypatch.context() as patch:
        for module in rows, decode, prefill:
            for operation in (each for each in vars(module).values() if hasattr(each, "is_triton")):
                patch.setattr(operation, "kernel", operation.reference)
        patch.setattr(prepare, "kernel", prepare.reference)
        with compared():
            model_trial.exercise(decoder, 4)
        patch.setattr(rows.add_normed, "kernel", lambda hidden, *_: hidden)
        with pytest.raises(Mismatch) as caught, compared():
            model_trial.exercise(decoder, 4)
    assert caught.value.operation is rows.add_normed


@pytest.mark.gpu
def test_a_wrong_triton_binary_with_a_valid_checksum_is_refused_at_start_up(checkpoints, tmp_path):
    """In a process of its own, since a Triton function keeps the first binary that it has loaded."""
    model, bundle = checkpoints / "llama-bf16", tmp_path / "bundle"
    kernels = all_kernels(Checkpoint.open(model), Options(), "sm_90a")
    write_bundle(kernels, bundle)
    (embed,) = [kernel for kernel in kernels if kernel.name.startswith("embed")]
    constants = {name: value // 2 if name == "WIDTH" else value for name, value in embed.function.constants}
    wrong = fetch(replace(embed.function, constants=tuple(constants.items())).kernel("sm_90a"))
    add_to_bundle(bundle, {embed: replace(wrong, toolchain="Triton 9.9")})
    program = "import sys, mirgemm; mirgemm.LLM(sys.argv[1], plans=sys.argv[2], kv_cache_tokens=256)"
    done = subprocess.run([sys.executable, "-c", program, model, bundle], capture_output=True, text=True)
    # An operation may launch several binaries, so the error names the compilers of all Triton kernels.
    assert re.search(r"PlanError: The kernel of embed, as compiled by Triton [\d.]+ or Triton 9.9, is", done.stderr)
    assert f"mirgemm plans clear {bundle} && mirgemm precompile {model}" in done.stderr
