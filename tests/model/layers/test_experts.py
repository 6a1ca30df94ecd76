"""A routed layer against a float32 product of its dequantized weights, expert by expert."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from model_support import error
from torch.nn.functional import linear

from cutlass_plans import Gate, Weight, quantize
from cutlass_plans.gemm.reference import apply_gate
from mirgemm.model.architectures import Routing
from mirgemm.model.kernels.inputs import prepare
from mirgemm.model.kernels.rows import Norm
from mirgemm.model.layers.building import FusedShard, build_projection
from mirgemm.model.layers.feed_forward import Experts, Routed

GATE = Gate.clamped()


def random_mxfp4(size, device):
    codes = torch.randint(256, (size, size // 2), dtype=torch.uint8, device=device)
    return Weight("mxfp4", codes, torch.randint(119, 121, (size, size // 32), dtype=torch.uint8, device=device))


def act_order(size, device):
    weight = quantize(torch.randn(size, size, device=device) * size**-0.5, "int4", group_size=32)
    return replace(weight, group_index=torch.randperm(size, device=device) // 32)


class Layer:
    def __init__(self, experts, size, device, make=random_mxfp4):
        def member():
            return FusedShard(
                [make(size, device) for _ in range(experts)], torch.randn(experts, size, device=device) * 0.1
            )

        self.size, self.device, self.gate, self.up, self.down = size, device, member(), member(), member()
        self.router = Weight.dense(torch.randn(experts, size, device=device) * size**-0.5)
        self.layer = Experts(
            Norm(torch.rand(size, device=device) + 0.5, 1e-5),
            Routed(
                Routing(experts, 4, True, "router"),
                build_projection([FusedShard([self.router], [None])]),
                build_projection([self.gate, self.up], GATE, stacked=True),
                build_projection([self.down], stacked=True),
            ),
        )

    def check(self, tokens, favourites=()):
        bias = torch.zeros(self.layer.routed.routing.experts, device=self.device)
        bias[list(favourites)] = 100
        router = build_projection([FusedShard([self.router], [bias])])
        layer = replace(self.layer, routed=replace(self.layer.routed, router=router))
        hidden = (torch.randn(tokens, self.size, device=self.device) * 0.1).bfloat16()
        x = prepare(hidden, layer.norm)
        logits = router(x, dtype=torch.float32)  # the layer's own, or a near tie would choose another expert
        assert error(logits, x.float() @ self.router.dequantize().T + bias) < 1e-4
        best, order = logits.sort(dim=1, descending=True, stable=True)
        shares, chosen, want = best[:, :4].softmax(1), order[:, :4], hidden.float()
        for expert in chosen.unique().tolist():
            rows, ranks = (chosen == expert).nonzero().unbind(1)
            gate, up, down = (
                (m.weights[expert].dequantize(), m.biases[expert]) for m in (self.gate, self.up, self.down)
            )
            inner = apply_gate(GATE, linear(x[rows].float(), *gate), linear(x[rows].float(), *up))
            want[rows] += shares[rows, ranks, None] * linear(inner, *down)
        got = layer(hidden).float()
        assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 8e-3


@pytest.fixture(scope="module")
def real_size():
    yield (layers := cache(lambda experts: Layer(experts, 2880, "cuda")))
    layers.cache_clear()


@pytest.mark.parametrize("make", [random_mxfp4, act_order])
@pytest.mark.parametrize("favourites", [(), (0, 2, 3, 5)])
def test_small_layer(device, make, favourites):
    Layer(6, 96, device, make).check(9, favourites)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 64, 4096])
@pytest.mark.parametrize("favourites", [(), (0, 7, 8, 31)], ids=["spread", "all the same"])
def test_layer_of_gpt_oss_20b(real_size, tokens, favourites):
    real_size(32).check(tokens, favourites)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_last_expert_of_gpt_oss_120b(real_size, tokens):
    real_size(128).check(tokens, (1, 64, 126, 127))
