import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cutlass_plans import Gate, Weight, pack, pack_gated, stack_experts
from cutlass_plans.weights import layout
from cutlass_plans.weights.encoding import ENCODINGS, FP8_ENCODINGS, Encoding
from cutlass_plans.weights.samples import random_weight
from cutlass_plans.weights.weight import E2M1, split_nibbles

QUANTIZED = [encoding for encoding in ENCODINGS if encoding.format != "bf16"]


def values(packed):
    scale = 1 if packed.column_scale is None else packed.column_scale[:, None].double()
    return packed.dequantized().double() * scale


def bf16_pair(bits):
    return torch.tensor([bits & 0xFFFF, bits >> 16], dtype=torch.uint16).view(torch.bfloat16).double()


@given(st.sampled_from([*QUANTIZED, *FP8_ENCODINGS]), st.integers(1, 4), st.integers(1, 5))
def test_tiling_loses_no_bit(encoding, tiles, steps):
    codes = torch.randint(256, (16 * tiles, steps * 8 * encoding.code_bits), dtype=torch.uint8)
    assert torch.equal(layout.untile_codes(layout.tile_codes(codes, encoding), encoding), codes)
    if encoding.scale_bytes:
        scales = torch.randint(256, (16 * tiles, steps * encoding.scale_bytes), dtype=torch.uint8)
        assert torch.equal(layout.untile_scales(layout.tile_scales(scales, encoding), encoding), scales)


def test_the_kernels_shifts_and_masks_give_each_lanes_fragment():
    codes = torch.randint(256, (16, 32), dtype=torch.uint8)
    nibbles = split_nibbles(codes).long()
    e2m1 = torch.tensor(E2M1 + tuple(-value for value in E2M1)).double()
    fp4, int4 = (layout.tile_codes(codes, e).view(32, 4).tolist() for e in (Encoding("nvfp4"), Encoding("int4", 128)))
    for lane, piece in torch.cartesian_prod(torch.arange(32), torch.arange(4)).tolist():
        word = fp4[lane][piece] % 2**32
        placed = [word, word >> 3 | word << 29, word >> 6 | word << 26, (word & 0x001B001B) * 0x1084]
        for register in range(4):
            k = 16 * piece + 8 * (register // 2) + 2 * (lane % 4)
            want = nibbles[lane // 4 + 8 * (register % 2), k : k + 2]
            assert torch.equal(bf16_pair(placed[register] & 0x81C081C0) * 2.0**126, e2m1[want])
            assert torch.equal(bf16_pair(int4[lane][piece] >> 4 * register & 0x000F000F | 0x43004300), want + 128.0)


@given(st.sampled_from(ENCODINGS), st.integers(1, 70), st.integers(1, 5))
def test_packing_keeps_the_values(encoding, n, groups):
    weight = random_weight(encoding, n, groups * max(encoding.group_size, 32))
    got, want = values(pack(weight)), weight.dequantize().double()
    assert not got[n:].any()
    # A code times an INT4 or FP8 group's scale is rounded to BF16. The other formats are exact.
    assert (got[:n] - want).norm() <= {"int4": 6e-3, "fp8_block": 2**-8}.get(encoding.format, 1e-7) * want.norm()
    assert sum(tensor.nbytes for tensor in pack(weight).tensors[:2] if tensor is not None) == pack(weight).form.nbytes


@given(st.integers(-100, 100), st.integers(1, 128))
def test_a_float32_block_scale_is_not_rounded_before_it_multiplies(exponent, last):
    codes = torch.randint(0x7F, (16, 256 + last), dtype=torch.uint8).view(torch.float8_e4m3fn)
    weight = Weight("fp8_block", codes, (torch.rand(16, 3) - 0.5) * 2.0**exponent)
    got, want = values(pack(weight)), weight.dequantize().double()
    assert ((got - want).abs() <= (2**-8 + 2**-14) * want.abs()).all()  # one rounding to BF16, not two


@given(st.sampled_from([32, 96, 128, 256]), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_the_last_int4_group_may_be_short(group, whole, eights, has_zeros):
    k, scales = whole * group + 8 * eights, 2.0 ** torch.randint(-4, 4, (5, whole + 1))
    zeros = torch.randint(16, scales.shape, dtype=torch.uint8) if has_zeros else None
    weight = Weight("int4", torch.randint(256, (5, k // 2), dtype=torch.uint8), scales, zeros, group=group)
    index = torch.arange(k) // group
    want = (split_nibbles(weight.codes).float() - (zeros[:, index] if has_zeros else 8)) * scales[:, index]
    assert torch.equal(weight.dequantize(), want) and torch.equal(values(pack(weight))[:5], want.double())


def test_every_nvfp4_scale_is_exact():
    scales = torch.tensor([byte for byte in range(256) if byte % 128 != 0x7F], dtype=torch.uint8)[:, None]
    codes = (torch.arange(8, dtype=torch.uint8) * 0x22 + 0x10).expand(len(scales), 8)
    weight = Weight("nvfp4", codes, scales.view(torch.float8_e4m3fn))
    assert torch.equal(values(pack(weight))[: len(scales)], weight.dequantize().double())


@given(st.integers(1, 150), st.integers(0, 100))
def test_mxfp4_scales_are_exact_anywhere_in_their_range(least, spread):
    scales = torch.tensor([[least, least + spread]], dtype=torch.uint8)
    weight = Weight("mxfp4", torch.randint(256, (1, 32), dtype=torch.uint8), scales)
    assert torch.equal(values(pack(weight))[:1], weight.dequantize().double())


def test_four_bits_stay_four_bits():
    packed = pack(random_weight(Encoding("mxfp4"), 2880, 2880))
    assert packed.nbytes < 1.005 * 2880 * 2880 * (1 / 2 + 1 / 32)


def test_what_cannot_share_a_launch_is_refused():
    a, b, c = (random_weight(Encoding(f), 16, k) for f, k in (("nvfp4", 64), ("mxfp4", 64), ("nvfp4", 128)))
    for weights in ([], [a, b], [a, c]):
        with pytest.raises(ValueError, match="one encoding and K"):
            pack(weights)
    with pytest.raises(ValueError, match="biases"):
        pack(a, torch.ones(15))
    with pytest.raises(ValueError, match="one shape"):
        pack_gated(a, c, gate=Gate.GELU)
    with pytest.raises(ValueError, match="expert 1"):
        stack_experts([pack(a), pack(c)], 2)
    with pytest.raises(ValueError, match="expected 3"):
        stack_experts([pack(a), pack(a)], 3)
