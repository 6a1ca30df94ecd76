import os

import pytest
import torch

from cutlass_plans import Card, Spec, candidates, make_plan
from cutlass_plans.gemm.reference import reference_matmul
from cutlass_plans.gemm.stock import bf16
from cutlass_plans.gemm.stock.launch import problem
from cutlass_plans.gemm.stock.library import load_library
from cutlass_plans.runtime.store import fetch
from cutlass_plans.runtime.targets import REGISTERS_PER_BLOCK, TARGETS
from cutlass_plans.weights.encoding import Encoding, Gate
from cutlass_plans.weights.packing import Form, pack
from cutlass_plans.weights.weight import Weight


def operands(tokens, n, k, device="cpu", bias=False):
    scale = torch.rand(n, device=device) + 0.5 if bias else None
    weight = Weight("bf16", torch.randn(n, k, device=device).bfloat16(), row_scale=scale)
    packed = pack(weight, torch.randn(n) * 10 if bias else None)
    return torch.randn(tokens, k, device=device).bfloat16(), packed, torch.randn(tokens, n, device=device).bfloat16()


def stock_plan(x, packed, accumulate=False):
    spec = Spec(len(x), packed.form, accumulate=accumulate)
    choice = candidates(spec, Card.of(x.device))[-1]
    assert choice.tile == bf16.KERNEL
    return make_plan(spec, x.device, choice)


@pytest.mark.skipif(not os.environ.get("MIRGEMM_TEST_ALL_STOCK"), reason="takes minutes; set MIRGEMM_TEST_ALL_STOCK=1")
def test_it_compiles_to_wgmma_with_no_spills_and_fits_the_card():
    binary, library = fetch(bf16.KERNEL), load_library(bf16.KERNEL)
    assert all(word in binary.image for word in (b"wgmma.mma_async", b"cp.async.bulk.tensor", b"griddepcontrol.wait"))
    assert binary.spill_bytes == 0
    assert 0 < binary.registers * library.resources().threads <= REGISTERS_PER_BLOCK
    assert library.resources().shared_bytes <= TARGETS["sm_90a"].shared_bytes
    for n, k in [(8, 8), (304, 576), (301, 576), (304, 580)]:
        x, packed, out = operands(3, n, k)
        assert library.accepts(problem(x, packed, out)) == bf16.fits(packed.form, torch.bfloat16)


def test_it_is_not_offered_for_what_it_cannot_do():
    form = Form(Encoding("bf16"), 64, 64)
    assert bf16.fits(form, torch.bfloat16) and not bf16.fits(form, torch.float32)
    for change in ({"gate": Gate.SILU}, {"experts": 2}, {"encoding": Encoding("fp8")}):
        assert not bf16.fits(form._replace(**change), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("bias, accumulate", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("tokens, n, k", [(1, 8, 8), (129, 304, 576), (700, 2880, 2880), (4100, 4104, 72)])
def test_it_matches_the_reference(tokens, n, k, bias, accumulate):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    x, packed, out = operands(tokens, n, k, "cuda", bias)
    expected = reference_matmul(x, packed, torch.float32, out.float() if accumulate else None)
    stock_plan(x, packed, accumulate).execute(x, packed, out if accumulate else out.fill_(torch.nan))
    torch.testing.assert_close(out.float(), expected, rtol=2**-7, atol=1e-2)


@pytest.mark.gpu
def test_it_can_be_captured_in_a_graph():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    x, packed, out = operands(300, 512, 256, "cuda")
    plan = stock_plan(x, packed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan.execute(x, packed, out)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out.float(), reference_matmul(x, packed, torch.float32), rtol=2**-7, atol=1e-2)
