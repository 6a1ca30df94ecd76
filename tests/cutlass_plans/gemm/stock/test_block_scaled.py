"""No Blackwell card has run these kernels, so this proves what can be proved without one.

A kernel takes a minute to compile: one for each instruction is checked, and all of them with MIRGEMM_TEST_ALL_STOCK=1.
"""

import os
import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from triton_interpreter import interpreted

from cutlass_plans import Card, Plan, Spec, candidates, matmul
from cutlass_plans.gemm import QuantizedInput, fits_fp4_cores, gemm_kernels
from cutlass_plans.gemm.reference import reference_matmul
from cutlass_plans.gemm.stock import block_scaled
from cutlass_plans.gemm.stock.epilogue import SeparateEpilogue, first_failure
from cutlass_plans.gemm.stock.launch import problem
from cutlass_plans.gemm.stock.library import load_library
from cutlass_plans.runtime import TritonFunction
from cutlass_plans.runtime.store import fetch
from cutlass_plans.runtime.targets import REGISTERS_PER_BLOCK, TARGETS
from cutlass_plans.weights import FP4_GROUP, Encoding, Form, Gate, PackedWeight, pack, pack_gated, repack, swizzle
from cutlass_plans.weights.samples import random_packed
from cutlass_plans.weights.weight import Weight, decode_e2m1, split_nibbles


def form_of(format, k=64, n=64, gate=None):
    return Form(Encoding(format), k, n, gate, block_scaled=True)


ARCHS = [arch for arch in TARGETS if fits_fp4_cores(form_of("nvfp4"), arch)]
ALL = [kernel for arch in ARCHS for format in FP4_GROUP for kernel in block_scaled.gemms(form_of(format), arch)]
FEW = [block_scaled.gemms(form_of("nvfp4"), "sm_100a")[-1]]  # each takes three minutes to compile


def random_fp4(format, rows, k, **fields):
    codes, shape = torch.randint(256, (rows, k // 2), dtype=torch.uint8), (rows, k // FP4_GROUP[format])
    if format == "mxfp4":
        return Weight(format, codes, torch.randint(120, 128, shape, dtype=torch.uint8), **fields)
    return Weight(format, codes, (torch.rand(shape) + 0.1).to(torch.float8_e4m3fn), **fields)


def as_input(x):
    return QuantizedInput(x.format, x.codes, swizzle(x.scales.view(torch.uint8)))


def error(got, want):
    return ((got.double().cpu() - want).norm() / want.norm()).item()


def prove_instruction(kernel):
    instruction = {
        "tcgen05": rf"tcgen05\.mma\.cta_group::{kernel.cluster}\.kind::mxf4(nvf4)?\.block_scale\.",
        "mma.sync": r"mma\.sync\.aligned\.\S*kind::mxf4(nvf4)?\.block_scale\.",
    }[TARGETS[kernel.arch].fp4_instruction]
    group = {"nvfp4": "(block16|scale_vec::4X)", "mxfp4": "(block32|scale_vec::2X)"}[kernel.format]
    ptx = fetch(kernel).image  # line information brings the PTX along
    assert re.search((instruction + group).encode(), ptx)
    assert b"griddepcontrol.wait" in ptx


def prove_resources(kernel):
    binary, resources = fetch(kernel), load_library(kernel).resources()
    assert binary.spill_bytes == 0
    assert 0 < binary.registers * resources.threads <= REGISTERS_PER_BLOCK
    assert 0 < resources.shared_bytes <= TARGETS[kernel.arch].shared_bytes
    assert resources.stages >= 2


def prove_layouts(kernel):
    """Reading our bytes at the offsets that CUTLASS's layout types give yields the right values."""
    for tokens, n, k in [(1, 8, 32), (300, 264, 352)]:
        x, w = random_fp4(kernel.format, tokens, k), random_fp4(kernel.format, n, k)
        weight = pack(w, block_scaled=True)
        arguments = problem(as_input(x), weight, torch.empty(tokens, n, dtype=torch.bfloat16))
        scale_type = torch.float8_e4m3fn if kernel.format == "nvfp4" else torch.float8_e8m0fnu
        for operand, first, (codes, scales), factor in [
            (x, 0, as_input(x)[1:], 1),
            (w, 2, weight.tensors[:2], weight.column_scale[:n, None]),
        ]:
            locate, rows = load_library(kernel).locate, range(operand.shape[0])
            offsets = torch.tensor([[locate(arguments, row, column) for column in range(k)] for row in rows])
            values = decode_e2m1(split_nibbles(codes.flatten()))[offsets[..., first]]
            values *= scales[offsets[..., first + 1]].view(scale_type).float()
            assert torch.equal(values * factor, operand.dequantize())


def prove_arguments(kernel):
    library = load_library(kernel)
    for n, k in [(8, 32), (576, 1536), (2880, 2880), (4096, 14336), (64, 96), (301, 64)]:
        form = form_of(kernel.format, k, n)
        anything = torch.empty(16)
        weight = PackedWeight(form, torch.empty(form.rows, k // 2, dtype=torch.uint8), *[anything] * 3)
        for tokens, accumulate in [(1, False), (129, True), (8192, False)]:
            codes, out = torch.empty(tokens, k // 2, dtype=torch.uint8), torch.empty(tokens, n, dtype=torch.bfloat16)
            arguments = problem(QuantizedInput(kernel.format, codes, anything), weight, out, accumulate)
            assert library.accepts(arguments) == fits_fp4_cores(form, kernel.arch), (tokens, n, k)


@pytest.mark.parametrize(
    "kernel", ALL if os.environ.get("MIRGEMM_TEST_ALL_STOCK") else FEW, ids=lambda k: f"{k.arch}-{k.name}"
)
def test_the_four_proofs(kernel):
    for prove in (prove_instruction, prove_resources, prove_layouts, prove_arguments):
        prove(kernel)


def test_every_kernel_is_emitted_with_its_own_source():
    """Two targets of one generation share theirs, and differ in the compiler's flags."""
    assert len({(k.arch, k.source()) for k in ALL}) == len({(k.arch, k.name) for k in ALL}) == len(ALL)


@given(st.sampled_from(list(FP4_GROUP)), st.integers(1, 200), st.integers(1, 7))
def test_a_weight_keeps_its_values_there_and_back(format, n, blocks):
    w = random_fp4(format, n, 32 * blocks, row_scale=torch.rand(n))
    if format == "nvfp4":  # zero, subnormal, largest and negative scales too
        w.scales.view(torch.uint8).random_(0, 0x7F).bitwise_or_(torch.randint(2, w.scales.shape).byte() << 7)
    else:
        w.scales.random_(90, 160)
    weight = pack(w, block_scaled=True)
    assert weight.codes.nbytes + weight.scales.nbytes == weight.form.nbytes
    assert format == "mxfp4" or weight.scales.max() < 0x7F  # the hardware's E4M3 has no sign
    for each, block_scaled_now in ((weight, True), (repack(weight, False), False), (repack(pack(w), True), True)):
        assert each.form == weight.form._replace(block_scaled=block_scaled_now)
        assert torch.equal((each.dequantized().float() * each.column_scale[:, None])[:n], w.dequantize())


@pytest.mark.parametrize("format", FP4_GROUP)
def test_the_gemm_keeps_each_projections_scale_and_bias_and_adds_the_residual(format):
    parts = [random_fp4(format, n, 96, row_scale=torch.tensor(scale)) for n, scale in ((24, 0.5), (16, 3.0))]
    x, bias, residual = random_fp4(format, 130, 96), torch.randn(24), torch.randn(130, 40).bfloat16()
    weight = pack(parts, [bias, None], block_scaled=True)
    want = x.dequantize().double() @ torch.cat([part.dequantize() for part in parts]).double().T
    want[:, :24] += bias
    assert error(matmul(as_input(x), weight), want) < 3e-3
    want += residual
    assert matmul(as_input(x), weight, residual=residual) is residual
    assert error(residual, want) < 4e-3


def test_a_gated_weight_gives_the_activation():
    x, gate, up = (random_fp4("nvfp4", rows, 64) for rows in (5, 24, 24))
    g, u = (x.dequantize().double() @ w.dequantize().double().T for w in (gate, up))
    got = matmul(as_input(x), pack_gated(gate, up, block_scaled=True))
    assert error(got, torch.nn.functional.silu(g) * u) < 3e-3


def test_other_operands_are_refused_and_no_tokens_give_no_rows():
    w, x = random_fp4("nvfp4", 8, 64), as_input(random_fp4("nvfp4", 3, 64))
    weight = pack(w, block_scaled=True)
    assert matmul(x._replace(codes=x.codes[:0]), weight).shape == (0, 8)
    for operands, message in [
        ((x._replace(scales=x.scales[:12]), weight), r"scales.*expected torch.uint8 \[512\]"),
        ((x._replace(codes=x.codes[:, :16]), weight), r"codes.*expected torch.uint8 \[3, 32\]"),
        ((x.dequantized(), weight), "in bf16; the weight is packed for nvfp4"),
        ((x, pack(w)), "in nvfp4; the weight is packed for bf16"),
    ]:
        with pytest.raises(ValueError, match=message):
            matmul(*operands)


@pytest.mark.parametrize(
    ("gate", "dtype", "accumulate"),
    [(Gate.SILU, torch.bfloat16, False), (Gate.clamped(), torch.float32, True), (None, torch.float32, False)],
)
def test_a_plan_finishes_the_sums_in_the_workspace_that_it_is_lent(device, gate, dtype, accumulate):
    """The reference stands in for the GEMM, which no card at hand may have the cores for."""

    def gemm(x, weight, sums, *_):
        ungated = weight.form._replace(gate=None, out_features=sums.shape[1])
        sums.copy_(reference_matmul(x, replace(weight, form=ungated)))

    spec = Spec(3, form_of("nvfp4", 64, 1032, gate), dtype, accumulate, input_format="nvfp4")
    x, weight = as_input(random_fp4("nvfp4", 3, 64).to(device)), random_packed(spec.form, device)
    epilogue, out = SeparateEpilogue(spec), torch.randn(3, 1032, device=device).to(dtype)
    plan = Plan(spec, candidates(spec, Card("sm_100a"))[0], weight.device, gemm, epilogue, epilogue.workspace_bytes)
    want = reference_matmul(x, weight, dtype, out if accumulate else None)
    with pytest.raises(ValueError, match=f"workspace.*{plan.workspace_bytes} or more"):
        plan.execute(x, weight, out)
    with interpreted() if device == "cpu" else nullcontext():
        plan.execute(x, weight, out, workspace=out.new_empty(plan.workspace_bytes, dtype=torch.uint8))
    assert error(out, want.cpu().double()) < 6e-3


@pytest.mark.parametrize("gate", [None, Gate.SILU])
def test_the_separate_epilogue_passes_its_trial_and_would_fail_it_without_its_residual(device, gate, monkeypatch):
    kernels, launch = SeparateEpilogue.kernels(form_of("nvfp4", gate=gate), "sm_100a"), TritonFunction.launch
    with interpreted() if device == "cpu" else nullcontext():
        assert first_failure(device, kernels) is None
        monkeypatch.setattr(TritonFunction, "launch", lambda *given: launch(*given[:6], 0, *given[7:]))
        assert all(first_failure(device, [kernel]).suspects == [kernel] for kernel in kernels)


@given(st.sampled_from(ARCHS), st.integers(1, 20000), st.integers(1, 4000), st.booleans())
def test_selection_stays_among_the_listed_kernels(arch, tokens, eights, deterministic):
    spec = Spec(tokens, form_of("nvfp4", 4096, 8 * eights), deterministic=deterministic, input_format="nvfp4")
    found = [choice.tile for choice in candidates(spec, Card(arch, 148))]
    assert found and set(found) <= set(gemm_kernels(spec.form, arch, deterministic))
    assert len(found) == 1 or not deterministic
    assert not candidates(spec, Card("sm_90a"))


def test_tiles_grow_with_the_tokens():
    specs = [Spec(tokens, form_of("nvfp4", 4096, 4096), input_format="nvfp4") for tokens in (1, 8192)]
    chosen = [candidates(spec, Card("sm_100a", 148))[0].tile for spec in specs]
    assert [(kernel.tile[1], kernel.cluster) for kernel in chosen] == [(64, 1), (128, 2)]
