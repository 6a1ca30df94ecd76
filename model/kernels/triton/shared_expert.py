"""Adding routed experts and a shared one to the hidden state. A program takes one token's whole row."""

import triton
import triton.language as tl

from .routing import weighted_sum
from .rows import chain


@triton.jit
def normed(values, weights, eps, WIDTH: tl.constexpr):
    return values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weights


@triton.jit
def combine_gated(
    hidden, y, places, weights, shared, x, gate, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own, inside = token * WIDTH + columns, columns < WIDTH
    gate_weights = tl.load(gate + columns, inside, 0.0).to(tl.float32)
    chain()
    inputs, residual = tl.load(x + own, inside, 0.0).to(tl.float32), tl.load(hidden + own, inside).to(tl.float32)
    values = tl.load(shared + own, inside).to(tl.float32)
    routed = weighted_sum(y, places, weights, token, columns, TOP_K, WIDTH)
    tl.store(hidden + own, residual + routed + tl.sigmoid(tl.sum(inputs * gate_weights)) * values, inside)


@triton.jit
def combine_normed(
    hidden,
    y,
    places,
    weights,
    shared,
    shared_norm,
    routed_norm,
    sum_norm,
    eps,
    scale,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own, inside = token * WIDTH + columns, columns < WIDTH
    shared_weights, routed_weights = (
        tl.load(shared_norm + columns, inside, 0.0),
        tl.load(routed_norm + columns, inside, 0.0),
    )
    sum_weights = tl.load(sum_norm + columns, inside, 0.0)
    chain()
    values, residual = tl.load(shared + own, inside, 0.0).to(tl.float32), tl.load(hidden + own, inside).to(tl.float32)
    routed = weighted_sum(y, places, weights, token, columns, TOP_K, WIDTH)
    both = normed(values, shared_weights, eps, WIDTH) + normed(routed, routed_weights, eps, WIDTH)
    tl.store(hidden + own, (residual + normed(both, sum_weights, eps, WIDTH)) * scale, inside)
