"""Kernels that map each row to a row. A program takes BLOCK features of one row, so its bits depend on no other row."""

import triton
import triton.language as tl


@triton.jit
def chain():
    """Let the next kernel start its preamble, then wait for the results of the one before."""
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()


@triton.jit
def inverse_rms(values, row, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """1 / rms of `row`, of which this program holds `values`."""
    if WIDTH <= BLOCK:
        squares = values * values
    else:
        squares = tl.zeros([BLOCK], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            part = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
            squares += part * part
    return tl.rsqrt(tl.sum(squares) / WIDTH + eps)


@triton.jit
def embed(out, table, tokens, table_stride, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    # Waiting first makes this a barrier: the rest of the step may read the batch and old pages before they wait.
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(tokens + row) * table_stride + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values.to(tl.float32) * scale, columns < WIDTH)


@triton.jit
def add_normed(hidden, x, weight, eps, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weights = tl.load(weight + columns, inside)
    chain()
    values = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
    residual = tl.load(hidden + start + columns, inside).to(tl.float32)
    normed = values * inverse_rms(values, x + start, eps, WIDTH, BLOCK) * weights
    tl.store(hidden + start + columns, (residual + normed) * scale, inside)


@triton.jit
def soft_cap(logits, stride, width, cap, BLOCK: tl.constexpr):
    chain()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + tl.program_id(0) * stride + columns
    values = tl.load(pointers, columns < width) / cap
    decay = tl.exp(-2.0 * tl.abs(values))  # never overflows
    tl.store(pointers, tl.where(values < 0, -cap, cap) * (1.0 - decay) / (1.0 + decay), columns < width)


@triton.jit
def activate(out, gate, up, width, slope, cubic, limit, shift, BLOCK: tl.constexpr):
    """g * sigmoid(slope g + cubic g^3) * (up + shift), clamped at `limit`: every gated activation has this form."""
    chain()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    g = tl.load(gate + offsets, columns < width)
    u = tl.load(up + offsets, columns < width)
    g = tl.where(g > limit, limit, g)
    u = tl.where(u > limit, limit, tl.where(u < -limit, -limit, u))
    tl.store(out + offsets, g / (1.0 + tl.exp(-g * (slope + cubic * g * g))) * (u + shift), columns < width)


@triton.jit
def multiply_by_gate(
    out,
    x,
    x_stride,
    gate,
    gate_stride,
    part_stride,
    slope,
    cubic,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIGMOID: tl.constexpr,
    BLOCK: tl.constexpr,
):
    chain()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < PARTS * WIDTH
    g = tl.load(gate + row * gate_stride + columns // WIDTH * part_stride + columns % WIDTH, inside).to(tl.float32)
    values = tl.load(x + row * x_stride + columns, inside).to(tl.float32) * tl.sigmoid(g * (slope + cubic * g * g))
    tl.store(out + row * PARTS * WIDTH + columns, values if SIGMOID else values * g, inside)
