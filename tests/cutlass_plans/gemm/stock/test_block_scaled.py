"""No Blackwell card has run these kernels, so this proves what can be proved without one.

A kernel takes a minute to compile: one for each target is checked, and all of them with MIRGEMM_TEST_ALL_STOCK=1.
"""

import os
import re
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from triton_interpreter import interpreted

from cutlass_plans.gemm.reference import apply_gate
from cutlass_plans.gemm.stock import block_scaled
from cutlass_plans.gemm.stock.block_scaled import BlockScaledWeight
from cutlass_plans.gemm.stock.library import load_library
from cutlass_plans.gemm.stock.scale_layout import swizzle
from cutlass_plans.runtime.store import fetch
from cutlass_plans.runtime.targets import REGISTERS_PER_BLOCK, TARGETS
from cutlass_plans.weights.encoding import Encoding, Gate
from cutlass_plans.weights.packing import Form, pack, pack_gated
from cutlass_plans.weights.weight import FP4_GROUP, Weight, decode_e2m1, split_nibbles

ALL = [kernel for arch in ("sm_100a", "sm_120a") for f in FP4_GROUP for kernel in block_scaled.products(f, arch)]
FEW = [block_scaled.products("nvfp4", "sm_100a")[-1], block_scaled.products("mxfp4", "sm_120a")[0]]


def random_fp4(format, rows, k, **fields):
    codes, shape = torch.randint(256, (rows, k // 2), dtype=torch.uint8), (rows, k // FP4_GROUP[format])
    if format == "mxfp4":
        return Weight(format, codes, torch.randint(120, 128, shape, dtype=torch.uint8), **fields)
    return Weight(format, codes, (torch.rand(shape) + 0.1).to(torch.float8_e4m3fn), **fields)


def as_input(x):
    return x.codes, swizzle(x.scales.view(torch.uint8))


def error(got, want):
    return ((got.double().cpu() - want).norm() / want.norm()).item()


def prove_instruction(kernel):
    instruction = {
        "sm_100a": rf"tcgen05\.mma\.cta_group::{kernel.cluster}\.kind::mxf4(nvf4)?\.block_scale\.",
        "sm_120a": r"mma\.sync\.aligned\.\S*kind::mxf4(nvf4)?\.block_scale\.",
    }[kernel.arch]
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
        (codes, scales), weight = as_input(x), BlockScaledWeight.of(pack(w))
        problem = block_scaled.problem(codes, scales, weight, torch.empty(tokens, n, dtype=torch.bfloat16))
        scale_type = torch.float8_e4m3fn if kernel.format == "nvfp4" else torch.float8_e8m0fnu
        for operand, first, (codes, scales), factor in [
            (x, 0, as_input(x), 1),
            (w, 2, weight.tensors[:2], weight.column_scale[:n, None]),
        ]:
            locate, rows = load_library(kernel).locate, range(operand.shape[0])
            offsets = torch.tensor([[locate(problem, row, column) for column in range(k)] for row in rows])
            values = decode_e2m1(split_nibbles(codes.flatten()))[offsets[..., first]]
            values *= scales[offsets[..., first + 1]].view(scale_type).float()
            assert torch.equal(values * factor, operand.dequantize())


def prove_arguments(kernel):
    library = load_library(kernel)
    for n, k in [(8, 32), (576, 1536), (2880, 2880), (4096, 14336), (64, 96), (301, 64)]:
        form = Form(Encoding(kernel.format), k, n)
        anything = torch.empty(16)
        weight = BlockScaledWeight(form, torch.empty(form.rows, k // 2, dtype=torch.uint8), *[anything] * 3)
        for tokens, accumulate in [(1, False), (129, True), (8192, False)]:
            codes, out = torch.empty(tokens, k // 2, dtype=torch.uint8), torch.empty(tokens, n, dtype=torch.bfloat16)
            problem = block_scaled.problem(codes, anything, weight, out, accumulate)
            assert library.accepts(problem) == block_scaled.fits(form, kernel.arch), (tokens, n, k)


@pytest.mark.parametrize(
    "kernel", ALL if os.environ.get("MIRGEMM_TEST_ALL_STOCK") else FEW, ids=lambda k: f"{k.arch}-{k.name}"
)
def test_the_four_proofs(kernel):
    for prove in (prove_instruction, prove_resources, prove_layouts, prove_arguments):
        prove(kernel)


def test_every_kernel_is_emitted_with_its_own_source():
    assert len({kernel.source() for kernel in ALL}) == len({(kernel.arch, kernel.name) for kernel in ALL}) == len(ALL)


@given(st.sampled_from(list(FP4_GROUP)), st.integers(1, 200), st.integers(1, 7))
def test_a_weight_keeps_its_values_there_and_back(format, n, blocks):
    w = random_fp4(format, n, 32 * blocks, row_scale=torch.rand(n))
    if format == "nvfp4":  # zero, subnormal, largest and negative scales too
        w.scales.view(torch.uint8).random_(0, 0x7F).bitwise_or_(torch.randint(2, w.scales.shape).byte() << 7)
    else:
        w.scales.random_(90, 160)
    weight = BlockScaledWeight.of(pack(w))
    assert format == "mxfp4" or weight.scales.max() < 0x7F  # the hardware's E4M3 has no sign
    again = weight.packed()
    assert again.form == weight.form
    assert torch.equal((again.widened().float() * again.column_scale[:, None])[:n], w.dequantize())


@pytest.mark.parametrize("format", FP4_GROUP)
def test_the_product_keeps_each_projections_scale_and_bias_and_adds_the_residual(format):
    parts = [random_fp4(format, n, 96, row_scale=torch.tensor(scale)) for n, scale in ((24, 0.5), (16, 3.0))]
    x, bias, residual = random_fp4(format, 130, 96), torch.randn(24), torch.randn(130, 40).bfloat16()
    weight = BlockScaledWeight.of(pack(parts, [bias, None]))
    want = x.dequantize().double() @ torch.cat([part.dequantize() for part in parts]).double().T
    want[:, :24] += bias
    assert error(block_scaled.matmul(*as_input(x), weight), want) < 3e-3
    want += residual
    assert block_scaled.matmul(*as_input(x), weight, residual=residual) is residual
    assert error(residual, want) < 4e-3


def test_a_gated_weight_gives_the_activation():
    x, gate, up = (random_fp4("nvfp4", rows, 64) for rows in (5, 24, 24))
    g, u = (x.dequantize().double() @ w.dequantize().double().T for w in (gate, up))
    got = block_scaled.matmul(*as_input(x), BlockScaledWeight.of(pack_gated(gate, up)))
    assert error(got, torch.nn.functional.silu(g) * u) < 3e-3


def test_operands_of_another_shape_are_refused_and_no_tokens_give_no_rows():
    weight, (codes, scales) = (
        BlockScaledWeight.of(pack(random_fp4("nvfp4", 8, 64))),
        as_input(random_fp4("nvfp4", 3, 64)),
    )
    assert block_scaled.matmul(codes[:0], scales[:0], weight).shape == (0, 8)
    with pytest.raises(ValueError, match=r"scales.*expected torch.uint8 \[512\]"):
        block_scaled.matmul(codes, scales[:12], weight)
    with pytest.raises(ValueError, match=r"codes.*expected torch.uint8 \[3, 32\]"):
        block_scaled.matmul(codes[:, :16], scales, weight)


@pytest.mark.parametrize("gate", [Gate.SILU, Gate.GELU, Gate.clamped()])
def test_the_gate_kernel_matches_its_definition(device, gate):
    pairs = (torch.randn(3, 2 * 1032, device=device) * 5).bfloat16()
    out = pairs.new_empty(3, 1032)
    with interpreted() if device == "cpu" else nullcontext():
        block_scaled.launch_gate(gate, pairs, out)
    want = apply_gate(gate, *(half.flatten(1).float() for half in pairs.unflatten(1, (-1, 2, 8)).unbind(2)))
    torch.testing.assert_close(out.float(), want, rtol=2**-7, atol=1e-5)


@given(st.sampled_from(["sm_100a", "sm_120a"]), st.integers(1, 20000), st.integers(1, 4000), st.booleans())
def test_selection_stays_among_the_listed_kernels(arch, tokens, eights, deterministic):
    form = Form(Encoding("nvfp4"), 4096, 8 * eights)
    listed = block_scaled.kernels(form, arch, deterministic)
    assert block_scaled.select(tokens, form, arch, 148, deterministic) in listed
    assert len(listed) == 1 or not deterministic


def test_tiles_grow_with_the_tokens():
    form = Form(Encoding("nvfp4"), 4096, 4096)
    chosen = [block_scaled.select(tokens, form, "sm_100a", 148) for tokens in (1, 8192)]
    assert [(kernel.tile[1], kernel.cluster) for kernel in chosen] == [(64, 1), (128, 2)]
