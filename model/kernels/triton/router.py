"""An RMSNorm and a few rows of a BF16 weight, for one token. Every program repeats the norm."""

import triton
import triton.language as tl

from .rows import chain, inverse_rms


@triton.jit
def norm_and_multiply(
    normed,
    out,
    is_fp32,  # else `out` is BF16
    outputs,
    x,
    norm_weight,
    eps,
    weight,
    bias,
    has_bias,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    token, columns, rows = tl.program_id(1), tl.arange(0, BLOCK), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside, wanted = columns < WIDTH, rows < outputs
    factors = tl.load(norm_weight + columns, inside, 0.0)
    weights = tl.load(weight + rows[:, None] * WIDTH + columns[None, :], wanted[:, None] & inside[None, :], 0.0)
    biases = tl.load(bias + rows, wanted & (has_bias != 0), 0.0)
    chain()
    values = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    values = (values * inverse_rms(values, x, eps, WIDTH, BLOCK) * factors).to(tl.bfloat16)
    tl.store(normed + token * WIDTH + columns, values, inside & (tl.program_id(0) == 0))
    sums = tl.sum(weights.to(tl.float32) * values.to(tl.float32)[None, :], 1) + biases
    if is_fp32:
        tl.store(out.to(tl.pointer_type(tl.float32)) + token * outputs + rows, sums, wanted)
    else:
        tl.store(out.to(tl.pointer_type(tl.bfloat16)) + token * outputs + rows, sums, wanted)
