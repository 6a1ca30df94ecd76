import pytest
import torch
from model_support import Q, Sample, error

from cutlass_plans.gemm import quantize_fp8, quantize_input, quantizer
from cutlass_plans.weights.block_scaled import unswizzle
from cutlass_plans.weights.weight import FP4_GROUP, split_nibbles
from mirgemm.model.kernels.inputs import InputForm, prepare, prepare_fp8, quantize
from mirgemm.model.kernels.rows import Norm
from mirgemm.model.loading import load_weight

WIDTH = 576


def rows_of(count, device, width=WIDTH):
    """With a block of zeros, one too small for any scale and one that saturates."""
    x = torch.randn(count, width) * torch.randn(count, 1).exp()
    x[0, :32], x[0, 32:64], x[0, 64:96] = 0, x[0, 32:64] * 1e-7, x[0, 64:96] * 300
    return x.bfloat16().to(device)


def form_of(fp4, device):
    return InputForm(None, fp4, torch.tensor([0.0123], device=device) if fp4 == "nvfp4" else None)


@pytest.mark.parametrize("width", [36, WIDTH, 8200])
def test_norm(device, width):
    x, norm = torch.randn(3, width + 3, device=device).bfloat16()[:, 3:], Norm(torch.randn(width).to(device), 1e-5)
    assert error(prepare(x, norm), prepare.reference(x, norm)) < 1e-3


def test_chosen_rows_are_normed_and_put_in_act_order(device):
    x, norm = rows_of(5, device), Norm(torch.randn(WIDTH).to(device), 1e-5)
    form, rows = InputForm(torch.randperm(WIDTH).int().to(device)), torch.tensor([4, 1, 1]).int().to(device)
    assert error(prepare(x, norm, form, rows), prepare.reference(x, norm, form, rows)) < 1e-3


def test_each_expert_has_its_own_order_and_input_scale(device):
    x, experts = rows_of(4, device), torch.tensor([0, 2, 2, 1]).int().to(device)
    orders = torch.stack([torch.randperm(WIDTH) for _ in range(3)]).int().to(device)
    for form in InputForm(orders), InputForm(None, "nvfp4", torch.tensor([0.01, 0.2, 0.003], device=device)):
        assert torch.equal(prepare(x, None, form, None, experts), prepare.reference(x, None, form, None, experts))


@pytest.mark.parametrize("fp4", FP4_GROUP)
def test_quantized_and_dequantized_inputs_are_exact(device, fp4):
    x, form = rows_of(5, device), form_of(fp4, device)
    got = prepare(x, None, form)
    assert torch.equal(got, prepare.reference(x, None, form))
    assert not got[0, :32].any()


@pytest.mark.parametrize(("fp4", "count"), [("nvfp4", 129), ("mxfp4", 3)])
def test_fused_norm_and_quantization(device, fp4, count):
    check_fused(device, fp4, count)


@pytest.mark.gpu
@pytest.mark.parametrize("fp4", FP4_GROUP)
@pytest.mark.parametrize("count", [1, 129, 300])
def test_fused_norm_and_quantization_over_several_tiles_of_scales(fp4, count):
    check_fused("cuda", fp4, count)


def check_fused(device, fp4, count):
    x, form, norm = rows_of(count, device), form_of(fp4, device), Norm(torch.rand(WIDTH).to(device) + 0.5, 1e-5)
    assert all(map(torch.equal, quantize(x, None, form)[1:], quantize.reference(x, None, form)[1:]))  # padding included

    # The norm's sum, in float32, may round a rare tie the other way.
    _, codes, scales = quantize(x, norm, form)
    _, want_codes, want_scales = quantize.reference(x, norm, form)
    assert (split_nibbles(codes) != split_nibbles(want_codes)).float().mean() < 1e-4
    assert (scales != want_scales).float().mean() < 1e-4
    assert unswizzle(scales, count, WIDTH // FP4_GROUP[fp4])[:, 4:].any()


def outlying(count, width, device):
    """Rows with an outlier of 1,000 times the median, at their ends too; one of zeros; and one that is tiny."""
    x = torch.randn(count, width) * torch.randn(count, 1).exp()
    x[range(count), [-1, 0, *torch.randint(width, (count - 2,))]] = 1000 * x.abs().median(1).values
    x[2], x[3] = 0, x[3] * 1e-37
    return x.bfloat16().to(device)


def assert_same_fp8(got, want):
    assert got.format == want.format == "fp8"
    assert torch.equal(got.scales.cpu(), want.scales) and torch.equal(got.codes.cpu(), want.codes)


def check_fp8(count, width, device):
    x, norm = outlying(count, width + 3, device)[:, 3:], Norm(torch.randn(width).to(device), 1e-5)
    assert_same_fp8(prepare_fp8(x, None), quantize_fp8(x.cpu()))
    assert_same_fp8((quantize_input if x.is_cuda else quantizer._launch)(x), quantize_fp8(x.cpu()))

    # The norm's sum, in float32, may round a rare tie the other way.
    got, want = prepare_fp8(x, norm), prepare_fp8.reference(x.cpu(), Norm(norm.weight.cpu(), norm.eps))
    same = got.scales.cpu() == want.scales
    assert same.float().mean() > 0.99 and (got.codes.cpu() != want.codes)[same].float().mean() < 1e-4
    assert_same_fp8(prepare_fp8(x[1:2], norm), got._replace(codes=got.codes[1:2].cpu(), scales=got.scales[1:2].cpu()))


@pytest.mark.parametrize("width", [36, WIDTH, 2880])
def test_fp8_inputs_are_exact_and_depend_on_no_other_row(device, width):
    check_fp8(4, width, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "width"), [(3001, 4096), (301, 14336), (77, 17408), (9, 53248), (9, 4099)])
def test_fp8_inputs_of_many_and_of_wide_rows(count, width):
    check_fp8(count, width, "cuda")


def test_fp8_inputs_in_act_order(device):
    x, experts = outlying(4, WIDTH, device), torch.tensor([0, 2, 2, 1]).int().to(device)
    orders = torch.stack([torch.randperm(WIDTH) for _ in range(3)]).int().to(device)
    want = quantize_fp8(x.gather(1, orders[experts].long()).cpu())
    assert_same_fp8(prepare_fp8(x, None, InputForm(orders), experts), want)
    norm, form = Norm(torch.randn(WIDTH).to(device), 1e-5), InputForm(orders[1])
    assert (prepare_fp8(x, norm, form).codes != prepare_fp8.reference(x, norm, form).codes).float().mean() < 1e-3


def test_the_public_quantizer_names_a_bad_input():
    with pytest.raises(ValueError, match="float32"):
        quantize_input(torch.ones(2, 64))


@pytest.mark.parametrize("name", ["qwen3-nvfp4-ct", "llama-nvfp4-modelopt"])
def test_nvfp4_inputs_match_their_producers(name):
    sample = Sample(name)
    weight = load_weight(sample.path, Q)
    form = InputForm(None, "nvfp4", torch.tensor([weight.input_scale]))
    x = prepare(sample.expected["probe_input"].bfloat16(), None, form).float() * weight.input_scale
    assert error(x @ weight.dequantize().T, sample.expected["probe_output"]) < 0.03
