import pytest
import torch
from torch.nn.functional import gelu, silu

from cutlass_plans import Gate, make_plan, matmul, pack, pack_gated, stack_experts
from cutlass_plans.gemm.spec import Spec
from cutlass_plans.weights.encoding import Encoding
from cutlass_plans.weights.samples import random_weight

NVFP4 = Encoding("nvfp4")


def close(got, want):
    return got.shape == want.shape and (got.double() - want).norm() < 4e-3 * want.norm()


def exact(x, weight):
    return x.double() @ weight.dequantize().double().T


@pytest.mark.parametrize("tokens", [1, 130])
def test_a_pack_keeps_each_scale_and_bias_and_adds_the_residual(device, tokens):
    x, bias = torch.randn(tokens, 96, device=device).bfloat16(), torch.randn(21, device=device)
    first, second = (random_weight(NVFP4, n, 96, device) for n in (21, 40))
    packed, want = pack([first, second], [bias, None]), torch.cat([exact(x, first) + bias, exact(x, second)], 1)
    assert close(matmul(x, packed, out_dtype=torch.float32), want)
    residual = torch.randn_like(want).bfloat16()
    want += residual
    assert matmul(x, packed, residual=residual) is residual
    assert close(residual, want)


@pytest.mark.parametrize(
    "gate, formula",
    [
        (Gate.SILU, lambda g, u: silu(g) * u),
        (Gate.GELU, lambda g, u: gelu(g, approximate="tanh") * u),
        (Gate.clamped(1), lambda g, u: g.clamp(max=1) * (1.702 * g.clamp(max=1)).sigmoid() * (u.clamp(-1, 1) + 1)),
    ],
)
def test_gates(device, gate, formula):
    x = torch.randn(5, 64, device=device).bfloat16()
    g, u = (random_weight(NVFP4, 21, 64, device) for _ in range(2))
    assert close(matmul(x, pack_gated(g, u, gate=gate)), formula(exact(x, g), exact(x, u)))


@pytest.mark.parametrize("counts", [(0, 2, 0, 1), (0, 0, 0, 150), (40, 1, 0, 0)])
def test_each_expert_takes_its_own_rows(device, counts):
    weights = [random_weight(NVFP4, 24, 64, device) for _ in counts]
    x = torch.randn(sum(counts), 64, device=device).bfloat16()
    offsets = torch.tensor((0, *counts), device=device).cumsum(0).int()
    want = torch.cat([exact(rows, weight) for rows, weight in zip(x.split(counts), weights, strict=True)])
    assert close(matmul(x, stack_experts(map(pack, weights), 4), offsets=offsets), want)


def test_any_view_and_no_tokens(device):
    weight, x = random_weight(NVFP4, 8, 48, device), torch.randn(3, 99, device=device).bfloat16()[:, 1:97:2]
    assert close(matmul(x, pack(weight)), exact(x, weight))
    assert matmul(x[:0], pack(weight)).shape == (0, 8)


def test_bad_operands_are_named(device):
    packed, x = pack(random_weight(NVFP4, 8, 64, device)), torch.ones(2, 64, device=device).bfloat16()
    for wrong, message in ((x.float(), "torch.float32"), (x[:, :32], r"\[tokens, 64\]"), (x.to("meta"), "on meta")):
        with pytest.raises(ValueError, match=message):
            matmul(wrong, packed)
    with pytest.raises(ValueError, match="offsets"):
        matmul(x, stack_experts([packed], 1))
    with pytest.raises(ValueError, match=r"out is .* expected .*\[2, 8\]"):
        matmul(x, packed, out=x.new_empty(3, 8))
    with pytest.raises(ValueError, match="CUDA device"):
        make_plan(Spec(1, packed.form), "cpu")
