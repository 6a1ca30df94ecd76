"""The kernels that prepare a GEMM's input: gather, RMSNorm and quantization, each only if asked for."""

import triton
import triton.language as tl

from cutlass_plans.triton_fp8 import store_fp8

from .rows import chain, inverse_rms


@triton.jit
def round_to_minifloat(magnitude, MANTISSA_BITS: tl.constexpr, LEAST_NORMAL: tl.constexpr, LARGEST: tl.constexpr):
    """Nearest, ties to even, saturating. Adding a number whose last place is the target's makes the adder round."""
    magnitude = tl.minimum(magnitude, LARGEST)
    exponent = tl.maximum(magnitude, LEAST_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000
    shifter = (exponent + ((23 - MANTISSA_BITS) << 23)).to(tl.float32, bitcast=True)
    return (magnitude + shifter) - shifter


@triton.jit
def minifloat_bits(magnitude, MANTISSA_BITS: tl.constexpr, LEAST_NORMAL: tl.constexpr):
    """The code of a magnitude that the format holds exactly. Subnormals count steps; normals rebias the exponent."""
    normal = ((magnitude / LEAST_NORMAL).to(tl.int32, bitcast=True) - (126 << 23)) >> (23 - MANTISSA_BITS)
    subnormal = (magnitude * ((1 << MANTISSA_BITS) / LEAST_NORMAL)).to(tl.int32)
    return tl.where(magnitude < LEAST_NORMAL, subnormal, normal)


@triton.jit
def prepare(
    out,
    out_scales,
    x,
    x_stride,
    row_count,
    rows,
    weight,
    eps,
    order,
    input_scale,
    experts,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
    ROWS: tl.constexpr,
    ORDER: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUP: tl.constexpr,  # inputs to a scale: 16 for NVFP4, 32 for MXFP4, 0 to keep BF16
    CODES: tl.constexpr,  # write codes and swizzled scales, not their products
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if CODES:
        inside &= row < row_count  # the rows beyond only pad the scales with zeros
    expert = 0
    if EXPERTS:
        chain()
        expert = tl.load(experts + row)
    sources = columns
    if ORDER:
        sources = tl.load(order + expert * WIDTH + columns, inside, 0)
    if NORM:
        weights = tl.load(weight + sources, inside, 0.0)
    if GROUP == 16:
        tensor_scale = tl.load(input_scale + expert)
    if not EXPERTS:
        chain()

    x += (tl.load(rows + row) if ROWS else tl.minimum(row, row_count - 1)) * x_stride
    values = tl.load(x + sources, inside, 0.0).to(tl.float32)
    if NORM:
        values = (values * inverse_rms(values, x, eps, WIDTH, BLOCK) * weights).to(tl.bfloat16).to(tl.float32)
    if GROUP == 0:
        tl.store(out + row * WIDTH + columns, values, inside)
    else:
        values = tl.reshape(values, [BLOCK // GROUP, GROUP])
        largest = tl.max(tl.abs(values), 1)
        if GROUP == 16:
            scales = round_to_minifloat(tl.div_rn(largest, 6.0 * tensor_scale), 3, 2.0**-6, 448.0)
            scale_bits = minifloat_bits(scales, 3, 2.0**-6)
            ratios = tl.div_rn(tl.abs(values), tl.where(scales > 0, scales * tensor_scale, 1.0)[:, None])
            ratios = tl.where(scales[:, None] > 0, ratios, 0.0)
        else:
            # E8M0 is a bare float32 exponent. Its least value is left out, so that a scale is never subnormal.
            scale_bits = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 2, 1)
            scales = (scale_bits << 23).to(tl.float32, bitcast=True)
            ratios = tl.abs(values) * ((254 - scale_bits) << 23).to(tl.float32, bitcast=True)[:, None]
            scale_bits = tl.where(largest > 0, scale_bits, 0)
        magnitudes = round_to_minifloat(ratios, 1, 1.0, 6.0)
        if CODES:
            codes = minifloat_bits(magnitudes, 1, 1.0) | tl.where(values < 0, 8, 0)
            even, odd = tl.split(tl.reshape(codes, [BLOCK // 2, 2]))
            pairs = tl.program_id(1) * (BLOCK // 2) + tl.arange(0, BLOCK // 2)
            tl.store(out + row * (WIDTH // 2) + pairs, even | (odd << 4), (pairs < WIDTH // 2) & (row < row_count))
            # A tile of 512 bytes has 4 scales for each of 128 rows. Rows r, r + 32, r + 64 and r + 96 lie side by side.
            TILES: tl.constexpr = (WIDTH // GROUP + 3) // 4
            blocks = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
            offsets = 512 * (row // 128 * TILES + blocks // 4) + 16 * (row % 32) + 4 * (row % 128 // 32) + blocks % 4
            tl.store(out_scales + offsets, scale_bits, blocks < 4 * TILES)
        else:
            dequantized = tl.where(values < 0, -magnitudes, magnitudes) * scales[:, None]
            tl.store(out + row * WIDTH + columns, tl.reshape(dequantized, [BLOCK]), inside)


@triton.jit
def prepare_fp8(
    codes,
    scales,
    x,
    x_stride,
    weight,
    eps,
    order,
    experts,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
    ORDER: tl.constexpr,
    EXPERTS: tl.constexpr,
):
    """A program holds a whole row, because its scale depends on all of it."""
    row, sources, weights, pieces = tl.program_id(0).to(tl.int64), (), (), ()
    if EXPERTS:
        chain()
        order += tl.load(experts + row) * WIDTH
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        source = tl.load(order + columns, columns < WIDTH, 0) if ORDER else columns
        sources += (source,)
        if NORM:
            weights += (tl.load(weight + source, columns < WIDTH, 0.0),)
    if not EXPERTS:
        chain()

    squares = tl.zeros([BLOCK], tl.float32)
    for piece in tl.static_range(len(sources)):
        inside = piece * BLOCK + tl.arange(0, BLOCK) < WIDTH
        values = tl.load(x + row * x_stride + sources[piece], inside, 0.0).to(tl.float32)
        squares += values * values
        pieces += (values,)
    if NORM:
        factor, normed = tl.rsqrt(tl.sum(squares) / WIDTH + eps), ()
        for piece in tl.static_range(len(sources)):
            normed += ((pieces[piece] * factor * weights[piece]).to(tl.bfloat16).to(tl.float32),)
        pieces = normed
    store_fp8(codes, scales, row, pieces, WIDTH, BLOCK)
