"""Weights that are packed for FP8 tensor cores."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cutlass_plans import Weight, pack
from cutlass_plans.weights import layout
from cutlass_plans.weights.encoding import FP8_ENCODINGS
from cutlass_plans.weights.samples import random_weight
from cutlass_plans.weights.weight import E2M1, split_nibbles

EVERY_CODE = torch.arange(8, dtype=torch.uint8) * 0x22 + 0x10


def values(packed, input_format="bf16"):
    return packed.dequantized(input_format).double() * packed.column_scale[:, None].double()


@given(st.sampled_from(FP8_ENCODINGS), st.integers(1, 40), st.integers(2, 5))
def test_bf16_inputs_meet_the_same_weights_and_fp8_ones_at_most_one_more_rounding(encoding, n, groups):
    weight = random_weight(encoding, n, groups * max(encoding.group_size, 32))
    ordinary, packed = pack(weight), pack(weight, activations="fp8")
    want, largest = values(ordinary), values(ordinary).abs().amax(1, keepdim=True)
    assert packed.form.encoding == encoding and packed.form.nbytes == ordinary.form.nbytes
    assert ((values(packed) - want).abs() <= 2**-11 * largest).all()
    rounding = {"nvfp4": 1 / 20, "int4": 2**-4 + 2**-7, "fp8_block": 2**-7}.get(encoding.format, 0)
    assert ((values(packed, "fp8") - want).abs() <= rounding * want.abs() + 2**-11 * largest).all()


@given(st.integers(20, 200))
def test_mxfp4_is_exact_within_eleven_exponents_of_its_rows_largest_and_rounded_below(largest):
    weight = Weight("mxfp4", EVERY_CODE.repeat(1, 40), (largest - torch.arange(20)).byte()[None])
    errors = (values(pack(weight, activations="fp8"), "fp8")[0] - weight.dequantize()[0]).view(20, 32).abs()
    assert not errors[:12].any() and 0 < errors[12:].max() <= 2.0 ** (largest - 127 - 13)


def test_an_nvfp4_block_with_too_small_a_scale_is_rounded_to_nearest():
    scales = torch.tensor([[0x70, *range(1, 0x18)]], dtype=torch.uint8).view(torch.float8_e4m3fn)
    weight = Weight("nvfp4", EVERY_CODE.repeat(1, 24), scales)
    want, got = weight.dequantize()[0, 16:], values(pack(weight, activations="fp8"))[0, 16:]
    nearest = (want.abs()[:, None] - torch.tensor(E2M1) * 2.0 ** (7 - 11)).abs().amin(1)
    assert torch.equal((got - want).abs().float(), nearest)


def test_the_kernels_table_has_every_nvfp4_scales_magnitudes_rounded_to_nearest():
    scales = torch.arange(0x20, 0x70, dtype=torch.uint8)[None].view(torch.float8_e4m3fn)
    packed = pack(Weight("nvfp4", EVERY_CODE.repeat(1, 80), scales), activations="fp8")
    stored = layout.untile_scales(packed.scales, packed.form.encoding)[0].long()
    words = torch.stack([stored * 0x00808080 + 0x0C880000, (stored * 0x01010101 + 0x39302920) // 2], 1)
    table = (words.int().view(torch.uint8) & 0x7F).view(torch.float8_e4m3fn).float()
    assert torch.equal(table, packed.dequantized("fp8")[0].view(80, 16)[:, :8].float())
    assert torch.equal(packed.dequantized()[0].view(80, 16)[:, :8].float(), table[:, 2:3] * torch.tensor(E2M1))


def test_a_lane_holds_sixteen_neighbours_with_the_even_ones_in_a_words_low_half():
    codes = torch.randint(256, (16, 32), dtype=torch.uint8)
    nibbles = split_nibbles(codes).view(2, 8, 4, 2, 4, 2)  # row half, g, t, j, pair, odd k
    words = layout.tile_codes(codes, FP8_ENCODINGS[2]).view(torch.uint8)
    assert torch.equal(split_nibbles(words).view(8, 4, 2, 2, 2, 4), nibbles.permute(1, 2, 3, 0, 5, 4))


def test_what_has_no_fp8_layout_is_refused():
    nvfp4 = random_weight(FP8_ENCODINGS[2], 16, 64)
    for weight, arguments in (Weight.dense(torch.ones(2, 8)), {}), (nvfp4, {"block_scaled": True}):
        with pytest.raises(ValueError, match="FP8 activations are for quantized ones"):
            pack(weight, activations="fp8", **arguments)
    with pytest.raises(ValueError, match="expected bf16 or fp8"):
        pack(nvfp4, activations="int8")
