import torch
from hypothesis import given
from hypothesis import strategies as st

from cutlass_plans.weights.block_scaled import swizzle, swizzled_bytes, unswizzle


@given(st.integers(0, 300), st.integers(1, 20))
def test_every_scale_lies_where_the_formula_says_and_the_rest_is_zero(rows, blocks):
    scales = torch.randint(1, 256, (rows, blocks), dtype=torch.uint8)
    r, b = torch.arange(rows)[:, None], torch.arange(blocks)
    expected = torch.zeros(swizzled_bytes(rows, blocks), dtype=torch.uint8)
    expected[512 * (r // 128 * -(-blocks // 4) + b // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + b % 4] = scales
    assert torch.equal(swizzle(scales), expected)
    assert torch.equal(unswizzle(expected, rows, blocks), scales)


def test_row_33_block_5_of_16_is_at_533():
    scales = torch.zeros(40, 16, dtype=torch.uint8)
    scales[33, 5] = 1
    assert swizzle(scales).nonzero().item() == 533
