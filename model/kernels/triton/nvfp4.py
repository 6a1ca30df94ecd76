"""A program rounds some blocks of 16 weights. It follows cutlass_plans/weights/quantization.py."""

import triton
import triton.language as tl


@triton.jit
def encode_e4m3(values):
    """To nearest, ties to even, for values from 0 to 448."""
    bits = values.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)  # keeps 3 of 23 bits; the biases are 127 and 7
    subnormal = (values * 512.0 + 8388608.0).to(tl.int32, bitcast=True) & 0xF  # 2^23 makes the adder round
    return tl.where(values < 0.015625, subnormal, normal)


@triton.jit
def decode_e4m3(codes):
    return tl.where(codes < 8, codes.to(tl.float32) * 0.001953125, ((codes + 960) << 20).to(tl.float32, bitcast=True))


@triton.jit
def round_to_e2m1(magnitudes):
    """Adding a number whose last place is E2M1's, 2^22 times the power of two below, makes the adder round."""
    magnitudes = tl.minimum(magnitudes, 6.0)
    power = tl.maximum(magnitudes, 1.0).to(tl.int32, bitcast=True) & 0x7F800000
    shifter = power.to(tl.float32, bitcast=True) * 4194304.0
    return (magnitudes + shifter) - shifter


@triton.jit
def squared_error(magnitudes, scale_codes):
    scales = decode_e4m3(scale_codes)[:, None]
    errors = round_to_e2m1(magnitudes * (1.0 / scales)) * scales - magnitudes
    return tl.sum(errors * errors, 1)


@triton.jit
def round_blocks(
    codes, scales, weights, count, inverse_scale, FIRST: tl.constexpr, LAST: tl.constexpr, BLOCKS: tl.constexpr
):
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    inside = (blocks < count)[:, None]
    values = tl.load(weights + blocks[:, None] * 16 + tl.arange(0, 16), inside, 0.0).to(tl.float32) * inverse_scale
    magnitudes = tl.abs(values)
    nearest = encode_e4m3(tl.div_rn(tl.max(magnitudes, 1), 6.0))
    best = tl.maximum(nearest, 1)
    least = squared_error(magnitudes, best)
    for step in tl.static_range(FIRST, LAST + 1):
        if step != 0:
            candidate = tl.minimum(tl.maximum(nearest + step, 1), 0x7E)
            error = squared_error(magnitudes, candidate)
            best, least = tl.where(error < least, candidate, best), tl.minimum(error, least)
    rounded = round_to_e2m1(tl.div_rn(magnitudes, decode_e4m3(best)[:, None]))
    # Codes 0 to 4 count halves, 4 to 6 count ones, and 7 is 6.
    nibbles = tl.minimum(tl.minimum(2 * rounded, rounded + 2), 7.0).to(tl.int32) + tl.where(values < 0, 8, 0)
    low, high = tl.split(tl.reshape(nibbles, BLOCKS, 8, 2))
    tl.store(codes + blocks[:, None] * 8 + tl.arange(0, 8), (low | (high << 4)).to(tl.uint8), inside)
    tl.store(scales + blocks, best.to(tl.uint8), blocks < count)
