"""Triton code that writes FP8 inputs. It lies outside `gemm`, whose import would make a compiler wait for torch."""

import triton
import triton.language as tl


@triton.jit
def fp8_scale(largest):
    """Of a token whose largest magnitude is given. The floor keeps its reciprocal finite."""
    return tl.maximum(largest, 2.0**-100) * (1 / 448)


@triton.jit
def fp8_codes(values, scale):
    """Of each 64, place 32j + 16h + 4t + i gets input 16t + 8j + 2i + h, which is the order of the weight's codes."""
    codes = (values * tl.div_rn(1.0, scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    by_digit = tl.reshape(codes, [values.shape[0] // 64, 4, 2, 4, 2])  # t, j, i, h
    return tl.reshape(tl.permute(by_digit, 0, 2, 4, 1, 3), values.shape)


@triton.jit
def store_fp8(codes, scales, token, pieces, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Quantizes a token. It is held as a tuple of float32 blocks, since one block would have to be a power of two."""
    PADDED: tl.constexpr = (WIDTH + 127) // 128 * 128
    magnitudes = tl.abs(pieces[0])
    for piece in tl.static_range(1, len(pieces)):
        magnitudes = tl.maximum(magnitudes, tl.abs(pieces[piece]))
    scale = fp8_scale(tl.max(magnitudes))
    tl.store(scales + token, scale)
    for piece in tl.static_range(len(pieces)):
        columns = piece * BLOCK + tl.arange(0, BLOCK)
        tl.store(codes + token * PADDED + columns, fp8_codes(pieces[piece], scale), columns < PADDED)


@triton.jit
def quantize_input(codes, scales, x, x_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    token, pieces = tl.program_id(0).to(tl.int64), ()
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        pieces += (tl.load(x + token * x_stride + columns, columns < WIDTH, 0.0).to(tl.float32),)
    store_fp8(codes, scales, token, pieces, WIDTH, BLOCK)
