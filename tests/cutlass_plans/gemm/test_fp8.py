"""GEMMs with FP8 inputs."""

import pytest
import torch

from cutlass_plans import Card, Spec, candidates, make_plan, matmul, pack
from cutlass_plans.gemm import best_input_format, gemm_kernels, quantize_fp8, reference_matmul
from cutlass_plans.gemm.fp8_input import fp8_values
from cutlass_plans.runtime.launch import preload
from cutlass_plans.weights import ENCODINGS_BY_NAME, Form, Weight, random_packed
from cutlass_plans.weights.samples import random_weight

FORMATS = ["fp8", "fp8_block", "nvfp4", "mxfp4", "int4g128z"]


def for_fp8(name):
    return ENCODINGS_BY_NAME[f"{name}_for_fp8"]


def errors(got, want):
    return (got.float() - want).norm(dim=1) / want.norm(dim=1)


def every_result(x, weight):
    spec = Spec(len(x.codes), weight.form, input_format="fp8")
    preload(gemm_kernels(weight.form, "sm_90a", deterministic=True))
    for choice in candidates(spec, Card.of("cuda")):
        plan = make_plan(spec, "cuda", choice)
        out = torch.full((spec.tokens, weight.form.out_features), torch.nan, dtype=torch.bfloat16, device="cuda")
        yield choice, plan.execute(x, weight, out, workspace=x.codes.new_empty(plan.workspace_bytes))


def test_an_input_keeps_its_largest_value_and_a_token_of_zeros_stays_zero():
    x = torch.randn(3, 200).bfloat16() * torch.tensor([[1e-20], [1e20], [0]]).bfloat16()
    quantized = quantize_fp8(x)
    values = fp8_values(quantized, 200) * quantized.scales[:, None]
    torch.testing.assert_close(values.abs().amax(1), x.float().abs().amax(1), rtol=1e-6, atol=0)
    assert ((values - x).abs() <= x.abs() / 16 + 2**-10 * quantized.scales[:, None]).all()
    assert quantized.codes.shape == (3, 256) and not fp8_values(quantized, 256)[:, 200:].any()


@pytest.mark.parametrize("name", FORMATS)
def test_fp8_inputs_cost_a_few_percent_and_few_tokens_keep_bf16(name, device):
    weight, x = random_weight(for_fp8(name), 200, 384, device), torch.randn(17, 384, device=device).bfloat16()
    packed, want = pack(weight, activations="fp8"), x.float() @ weight.dequantize().T
    assert 0.01 < errors(matmul(x, packed), want).max() < 0.06
    assert errors(matmul(x[:16], packed), want[:16]).max() < 0.006
    assert torch.equal(matmul(x[:1], packed, deterministic=True), matmul(x, packed, deterministic=True)[:1])


@pytest.mark.parametrize("deterministic", [False, True])
def test_autocast_does_not_round_the_sums(deterministic):
    weight, x = random_packed(Form(for_fp8("nvfp4"), 64, 16)), torch.randn(17, 64).bfloat16()
    expected = matmul(x, weight, out_dtype=torch.float32, deterministic=deterministic)
    with torch.autocast("cpu"):
        assert torch.equal(matmul(x, weight, out_dtype=torch.float32, deterministic=deterministic), expected)


def test_experts_keep_bf16_while_each_has_few_tokens():
    form = Form(for_fp8("mxfp4"), 64, 64, experts=32)
    assert [best_input_format(form, tokens) for tokens in (1, 256, 257)] == ["bf16", "bf16", "fp8"]


def test_an_input_and_a_weight_that_do_not_belong_together_are_refused():
    weight, x = random_weight(for_fp8("nvfp4"), 16, 64), torch.randn(2, 64).bfloat16()
    with pytest.raises(ValueError, match="the input is in fp8; the weight is packed for bf16"):
        matmul(quantize_fp8(x), pack(weight))
    with pytest.raises(ValueError, match="x.codes is"):
        matmul(quantize_fp8(x.repeat(1, 3)), pack(weight, activations="fp8"))
    assert not candidates(Spec(99, Form(for_fp8("nvfp4"), 64, 16), input_format="fp8"), Card("sm_100a"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("outlier", [1, 1000])
def test_every_tile_matches_the_reference_at_a_long_k_with_outliers(name, outlier):
    weight, x = random_packed(Form(for_fp8(name), 17408, 520), "cuda"), torch.randn(261, 17408, device="cuda")
    x[:, [3, 4000, 9999, 17407]] = outlier * x.abs().median()
    x = quantize_fp8(x)
    want = reference_matmul(x, weight, torch.float32)
    for choice, got in every_result(x, weight):
        assert errors(got, want).max() < 5e-3, str(choice)


@pytest.mark.gpu
def test_what_the_tensor_cores_cut_off_does_not_grow_with_k():
    """The worst case: all products have one sign. With no runs it would lose a quarter."""
    codes = torch.randn(136, 17408, device="cuda").abs().to(torch.float8_e4m3fn)
    weight, x = pack(Weight("fp8", codes), activations="fp8"), quantize_fp8(torch.randn(40, 17408, device="cuda").abs())
    want = reference_matmul(x, weight, torch.float32)
    for choice, got in every_result(x, weight):
        assert errors(got, want).max() < 0.1, str(choice)
