"""A program takes BLOCK features of one row."""

import triton
import triton.language as tl

from .rows import chain


@triton.jit
def copy_rows(out, out_stride, x, x_stride, rows, has_rows, width, BLOCK: tl.constexpr):
    chain()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(rows + row, has_rows != 0, row)
    tl.store(
        out + row * out_stride + columns, tl.load(x + source * x_stride + columns, columns < width), columns < width
    )


@triton.jit
def convolve_block(
    out, x, constants, predicted, predicted_stride, starts, start_count, width, taps, groups, add, BLOCK: tl.constexpr
):
    chain()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    first = 0  # the row at which this row's sequence starts
    for base in range(0, start_count, BLOCK):
        places = base + tl.arange(0, BLOCK)
        found = tl.load(starts + places, places < start_count, 0)
        first = tl.maximum(first, tl.max(tl.where(found <= row, found, 0)))
    total = tl.load(out + row * width + columns, inside & (add != 0), 0.0).to(tl.float32)
    for tap in range(tl.minimum(taps, row - first + 1)):
        own = tl.load(predicted + row * predicted_stride + tap * groups + columns // (width // groups), inside, 0.0)
        weights = tl.load(constants + tap * width + columns, inside, 0.0) + own.to(tl.float32)
        total += weights * tl.load(x + (row - tap) * width + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, total, inside)
