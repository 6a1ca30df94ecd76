import pytest
import torch
from model_support import error

from cutlass_plans.gemm import quantize_fp8
from mirgemm.model.architectures import Routing
from mirgemm.model.kernels.router import norm_and_multiply
from mirgemm.model.kernels.routing import combine, route
from mirgemm.model.kernels.rows import Norm
from mirgemm.model.kernels.shared_expert import ExpertNorms, combine_gated, combine_normed

WIDTH = 72
ROUTING = Routing(experts=6, top_k=3, renormalize=True, router="gate")


def assert_same_routes(x, logits, routing=ROUTING, scales=None):
    got, want = route(x, logits, routing, scales), route.reference(x, logits, routing, scales)
    for name in ("rows", "offsets", "experts", "places"):
        assert torch.equal(getattr(got, name), getattr(want, name)), name
    real = ~logits.isnan().any(1)
    torch.testing.assert_close(got.weights[real], want.weights[real], rtol=1e-5, atol=1e-7)
    return got


def inputs(tokens, device):
    return torch.randn(tokens, WIDTH, device=device).bfloat16(), torch.randn(tokens, ROUTING.experts, device=device) * 3


@pytest.mark.parametrize("tokens", [0, 1, 9, 70])
def test_route_and_combine(device, tokens):
    x, logits = inputs(tokens, device)
    routes = assert_same_routes(x, logits)
    y = torch.randn(len(routes.rows), WIDTH, device=device).bfloat16()
    want = combine.reference(x.clone(), y, routes)
    assert combine(x, y, routes) is x
    assert not tokens or error(x, want) < 1e-3


@pytest.mark.parametrize(("tokens", "width"), [(0, 72), (1, 600), (9, 72), (2, 4104)])
def test_rows_are_quantized_on_their_way(device, tokens, width):
    check_fp8_routes(device, tokens, width, ROUTING)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 1001])
@pytest.mark.parametrize(("width", "experts", "top_k"), [(2880, 32, 4), (2048, 256, 8)])
def test_rows_of_real_models_are_quantized_on_their_way(tokens, width, experts, top_k):
    check_fp8_routes("cuda", tokens, width, Routing(experts, top_k, renormalize=True, router="gate"))


def check_fp8_routes(device, tokens, width, routing):
    x, logits = torch.randn(tokens, width, device=device), torch.randn(tokens, routing.experts, device=device)
    x[::2, -1] = 1000
    plain, got = (route(x.bfloat16(), logits, routing, None, fp8) for fp8 in (False, True))
    assert all(map(torch.equal, got[1:-1], plain[1:-1]))
    want = quantize_fp8(plain.rows.cpu())
    assert torch.equal(got.rows.codes.cpu(), want.codes) and torch.equal(got.rows.scales.cpu(), want.scales)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 65, 20_000])
@pytest.mark.parametrize(("experts", "top_k"), [(6, 3), (256, 8), (512, 10)])
def test_up_to_more_chunks_than_one_scan_holds(tokens, experts, top_k):
    x, logits = inputs(tokens, "cuda")[0], torch.randn(tokens, experts, device="cuda")
    assert_same_routes(x, logits, Routing(experts, top_k, renormalize=True, router="gate"))


@pytest.mark.parametrize("tokens", [1, 3])
def test_softmax_over_all_experts_and_a_scale_for_each(device, tokens):
    routing = Routing(6, 3, renormalize=False, router="gate", scaled=True)
    assert_same_routes(*inputs(tokens, device), routing, torch.randn(6, device=device))


def test_ties_go_to_the_lower_index_and_a_row_of_nan_harms_no_other(device):
    x, logits = inputs(5, device)
    logits[:] = 1
    logits[0, 0], logits[0, 1:], logits[1] = -0.0, 0.0, -2
    logits[2] = torch.nan
    assert assert_same_routes(x, logits).offsets.tolist() == [0, 5, 10, 15, 15, 15, 15]


def test_weights_have_the_same_bits_in_any_batch(device):
    x, logits = inputs(65, device)
    first = [route(x[:tokens], logits[:tokens], ROUTING).weights[:1] for tokens in (1, 9, 65)]
    assert torch.equal(first[0], first[1]) and torch.equal(first[0], first[2])


@pytest.mark.parametrize("tokens", [1, 3])
def test_hundreds_of_experts(device, tokens):
    x, logits = inputs(tokens, device)[0], torch.randn(tokens, 300, device=device)
    assert_same_routes(x, logits, Routing(300, 10, renormalize=True, router="gate"))


@pytest.mark.parametrize(("width", "dtype", "biased"), [(72, torch.float32, True), (5120, torch.bfloat16, False)])
def test_a_norm_and_a_small_weight_in_one_launch(device, width, dtype, biased):
    x, weight = (torch.randn(rows, width, device=device).bfloat16() for rows in (3, 11))
    bias = 9 * torch.randn(11, device=device) if biased else None
    arguments = x, Norm(torch.randn(width, device=device), 1e-6), weight, bias, dtype
    for got, want in zip(norm_and_multiply(*arguments), norm_and_multiply.reference(*arguments), strict=True):
        assert got.dtype == want.dtype and error(got, want) < 2e-3


def test_a_shared_expert_joins_by_a_gate_or_by_norms(device):
    x, logits = inputs(5, device)
    routes = route.reference(x, logits, ROUTING)
    hidden, shared, y, gate = (torch.randn(rows, WIDTH, device=device).bfloat16() for rows in (5, 5, 15, 1))
    weights = tuple(torch.randn(3, WIDTH, device=device))
    for operation, arguments in (
        (combine_gated, (x, gate / 8)),
        (combine_normed, (ExpertNorms(weights, 1e-6, 0.7),)),
    ):
        want = operation.reference(hidden.clone(), y, routes, shared, *arguments)
        assert error(operation(hidden.clone(), y, routes, shared, *arguments), want) < 1e-3
