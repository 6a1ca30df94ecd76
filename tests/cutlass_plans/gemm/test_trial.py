"""A GEMM's binary is tried before its first use."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from cutlass_plans import Card, PlanError, Spec, candidates, matmul
from cutlass_plans.gemm import gemm_kernels
from cutlass_plans.gemm.case import TOLERANCE, Case
from cutlass_plans.gemm.kernel import CSRC, GemmKernel
from cutlass_plans.gemm.planning import plan_on
from cutlass_plans.gemm.trial import small, trials
from cutlass_plans.runtime import TARGETS, nvcc, store, write_bundle
from cutlass_plans.runtime.bundle import add_to_bundle
from cutlass_plans.weights import Encoding, Form, ceil_div, random_packed
from cutlass_plans.weights.encoding import ENCODINGS, FP8_ENCODINGS
from mirgemm import LLM
from mirgemm.binaries import all_kernels
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.loading import Options

# Each is a change to a header, and the tile in which it is planted.
FAULTS = {
    "what nvcc 13.5 made of split-K": ("epilogue_reduce.cuh", "cluster_address(from, rank)",
        "cluster_address(from, rank) - (__clusterSizeInBlocks() == 1 ? 1024 : 0)", lambda tile: not tile.persistent),
    "a persistent block's later turns": ("gemm.cuh", "    epilogue.store(role, sums);",
        "    if (!first) sums[0][0] = 0;\n    epilogue.store(role, sums);", lambda tile: tile.persistent),
    "stream-K's sums": ("stream_k.cuh", "to[3] += part.w", "to[3] += part.z", lambda tile: tile.stream_k),
}  # fmt: skip


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("encoding", [*ENCODINGS, *FP8_ENCODINGS[:5]], ids=lambda encoding: encoding.name)
def test_a_trial_has_later_turns_refilled_stages_and_every_way_to_split_k(encoding, arch):
    card = Card(arch, TARGETS[arch].multiprocessors)
    for kernel in {*gemm_kernels(encoding, arch), *gemm_kernels(encoding, arch, deterministic=True)}:
        tile, launches = kernel.tile, trials(kernel, card)
        whole = [spec for spec, choice in launches if choice.split == 1 and not choice.stream_k]
        longest = max(whole, key=lambda spec: spec.form.k_blocks)
        blocks = small(card).multiprocessors * tile.blocks // tile.pair * tile.pair
        turns = ceil_div(tile.count(longest.tokens, longest.form.rows), blocks) if tile.persistent else 1
        assert turns * longest.form.k_blocks > kernel.stages * tile.k_blocks and (turns > 1) == tile.persistent
        assert any(spec.form.experts and spec.form.gate for spec in whole)
        assert any(choice.split > 1 for _, choice in launches) == (not tile.persistent)
        assert any(choice.stream_k for _, choice in launches) == tile.stream_k


@pytest.mark.parametrize("default", [torch.float32, torch.bfloat16, torch.float64])
def test_a_case_finds_wrong_values_and_stray_writes_and_draws_from_its_own_generator(default):
    spec, state = Spec(9, Form(Encoding("nvfp4"), 128, 24), accumulate=True), torch.get_rng_state()

    def error(spoil):
        def execute(x, weight, out, offsets, workspace):
            spoil(matmul(x, weight, residual=out))

        return case.error(SimpleNamespace(spec=spec, device="cpu", workspace_bytes=0, execute=execute))

    torch.set_default_dtype(default)
    try:
        case = Case(spec, "cpu", "cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    assert error(lambda out: None) == 0 and torch.equal(state, torch.get_rng_state())
    assert error(lambda out: out[8, 23].add_(1)) > TOLERANCE
    assert error(lambda out: out[0, 0].fill_(torch.nan)) > TOLERANCE
    assert error(lambda out: out._base[0, 0].zero_()) > TOLERANCE


def miscompiled(kernel, fault, folder):
    header, right, wrong, _ = FAULTS[fault]
    source = (shutil.copytree(CSRC, folder) / header).read_text()
    assert right in source
    (folder / header).write_text(source.replace(right, wrong))
    binary = nvcc.compile_cubin(
        kernel.source(), kernel.arch, kernel.name, kernel.tile.threads, kernel.shared_bytes, folder
    )
    return replace(binary, toolchain="nvcc 13.9.1")


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_binary_with_a_valid_checksum_is_refused_before_any_request(fault, checkpoints, tmp_path):
    model, bundle = checkpoints / "llama-nvfp4a16-ct", tmp_path / "bundle"
    kernels = all_kernels(Checkpoint.open(model), Options(), "sm_90a")
    write_bundle(kernels, bundle)
    kernel = next(k for k in kernels if k.name.startswith("gemm_nvfp4") and FAULTS[fault][-1](k.tile))
    add_to_bundle(bundle, {kernel: miscompiled(kernel, fault, tmp_path / "csrc")})
    with pytest.raises(PlanError, match=f"{kernel.name}, as compiled by nvcc 13.9.1, is wrong.*mirgemm precompile"):
        LLM(model, plans=bundle, kv_cache_tokens=256)


@pytest.mark.gpu
def test_a_wrong_binary_in_the_cache_is_refused_by_matmul_even_inside_a_capture(tmp_path, monkeypatch):
    weight = random_packed(Form(Encoding("nvfp4"), 4096, 4096), "cuda")
    x = torch.randn(1, 4096, device="cuda").bfloat16()
    kernel = GemmKernel(weight.form.encoding, candidates(Spec(1, weight.form), Card.of("cuda"))[0].tile, "sm_90a")
    fault = list(FAULTS)[kernel.tile.persistent]
    wrong = miscompiled(kernel, fault, tmp_path / "csrc")
    monkeypatch.setenv("MIRGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "_fetched", {})
    monkeypatch.setattr(GemmKernel, "build", lambda _: wrong)
    plan_on.cache_clear()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        with pytest.raises(PlanError, match="nvcc 13.9.1, is wrong.*mirgemm plans clear"):
            matmul(x, weight)
