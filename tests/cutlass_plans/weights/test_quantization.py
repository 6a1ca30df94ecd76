import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cutlass_plans.weights.quantization import QUANTIZABLE, encode_e2m1, quantize, round_to_e2m1
from cutlass_plans.weights.weight import E2M1, decode_e2m1

FOUR_BITS = [format for format in QUANTIZABLE if format != "fp8"]


def block_errors(weight, dense):
    return (weight.dequantize().double() - dense).unflatten(1, (-1, weight.group_size)).norm(dim=-1)


@given(st.lists(st.floats(0, 8, width=32) | st.sampled_from([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]), min_size=1))
def test_e2m1_rounds_to_nearest_and_ties_to_even(values):
    nearest = [min(range(8), key=lambda code: (abs(E2M1[code] - value), code % 2)) for value in values]
    rounded = round_to_e2m1(torch.tensor(values))
    codes = encode_e2m1(rounded, torch.ones(len(values), dtype=torch.bool))
    assert codes.tolist() == [code + 8 for code in nearest]
    assert torch.equal(decode_e2m1(codes), -rounded)


@pytest.mark.parametrize("format", FOUR_BITS)
@pytest.mark.parametrize("size", [1e-20, 0.05, 1e20])
def test_the_search_makes_no_block_worse_and_the_whole_better(device, format, size):
    dense = (torch.randn(300, 512, device=device) * size).bfloat16()
    searched, plain = (block_errors(quantize(dense, format, search=search), dense) for search in (True, False))
    assert (searched <= plain * (1 + 1e-5)).all()
    assert searched.norm() < 0.99 * plain.norm() < 0.125 * dense.double().norm()


@pytest.mark.parametrize("format", FOUR_BITS)
@given(seed=st.integers(0, 999), n=st.integers(1, 9), blocks=st.integers(1, 5))
def test_what_a_format_holds_exactly_is_kept(format, seed, n, blocks):
    torch.manual_seed(seed)
    codes = torch.randint(16, (n, 32 * blocks))
    codes[:, ::16] = 0 if format == "int4" else 7
    dense = (codes - 8.0 if format == "int4" else decode_e2m1(codes)) * 2.0 ** torch.randint(-4, 4, (n, 1))
    assert torch.equal(quantize(dense, format).dequantize(), dense)


@pytest.mark.parametrize("size", [1e-20, 0.05, 1e20])
def test_fp8_has_a_scale_for_each_row(device, size):
    dense = torch.randn(9, 100, device=device) * size * 4.0 ** torch.arange(9, device=device)[:, None]
    assert (block_errors(quantize(dense, "FP8"), dense)[:, 0] < 0.04 * dense.double().norm(dim=1)).all()


@pytest.mark.parametrize("format", QUANTIZABLE)
def test_zeros_stay_zeros(format):
    assert not quantize(torch.zeros(2, 64), format).dequantize().any()


@pytest.mark.parametrize(("k", "asked", "group"), [(256, None, 128), (576, None, 64), (96, None, 32), (72, -1, 72)])
def test_int4_takes_the_largest_group_that_fits(k, asked, group):
    assert quantize(torch.randn(4, k), "INT4", group_size=asked).group_size == group


@pytest.mark.parametrize(
    ("weight", "format", "group_size", "message"),
    [
        (torch.ones(4, 40), "nvfp4", None, "K is 40.*16"),
        (torch.ones(4, 48), "mxfp4", None, "K is 48.*32"),
        (torch.ones(4, 576), "int4", 128, "group_size is 128.*576"),
        (torch.ones(4, 64), "int4", 16, "group_size is 16"),
        (torch.ones(4, 64), "nvfp4", 32, "group_size is 32"),
        (torch.ones(4, 64), "fp8", 32, "group_size is 32"),
        (torch.ones(4, 64), "int3", None, "int3"),
        (torch.ones(64), "int4", None, r"\[64\]"),
        (torch.ones(4, 64).int(), "int4", None, "int32"),
        (torch.full((4, 64), torch.nan), "int4", None, "NaN"),
    ],
)
def test_bad_arguments_are_named(weight, format, group_size, message):
    with pytest.raises(ValueError, match=message):
        quantize(weight, format, group_size=group_size)
