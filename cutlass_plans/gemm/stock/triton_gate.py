"""The gated activation as a kernel of its own, since a stock epilogue cannot pair two columns."""

import triton
import triton.language as tl


@triton.jit
def gate(out, pairs, out_stride, width, linear, cubic, limit, offset, RUN: tl.constexpr, BLOCK: tl.constexpr):
    """A row of `pairs` has RUN gates, their RUN ups, and so on."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gates = pairs + row * 2 * width + columns // RUN * 2 * RUN + columns % RUN
    g = tl.minimum(tl.load(gates, inside, 0.0).to(tl.float32), limit)
    up = tl.clamp(tl.load(gates + RUN, inside, 0.0).to(tl.float32), -limit, limit)
    tl.store(out + row * out_stride + columns, g * tl.sigmoid(g * (linear + cubic * g * g)) * (up + offset), inside)
