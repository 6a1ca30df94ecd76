"""The kernel of `epilogue.py`."""

import triton
import triton.language as tl


@triton.jit
def epilogue(
    out, sums, out_stride, width, accumulate, linear, cubic, limit, offset, GATE_ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """With a gate, a token's `sums` are GATE_ROWS gates, their GATE_ROWS ups, and so on. Without, GATE_ROWS is 0."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    if GATE_ROWS:
        gates = sums + token * 2 * width + columns // GATE_ROWS * 2 * GATE_ROWS + columns % GATE_ROWS
        g = tl.minimum(tl.load(gates, inside, 0.0).to(tl.float32), limit)
        up = tl.clamp(tl.load(gates + GATE_ROWS, inside, 0.0).to(tl.float32), -limit, limit)
        values = g * tl.sigmoid(g * (linear + cubic * g * g)) * (up + offset)
    else:
        values = tl.load(sums + token * width + columns, inside, 0.0).to(tl.float32)
    places = out + token * out_stride + columns
    residual = tl.load(places, inside & (accumulate != 0), 0.0).to(tl.float32)
    tl.store(places, values.to(out.dtype.element_ty).to(tl.float32) + residual, inside)
