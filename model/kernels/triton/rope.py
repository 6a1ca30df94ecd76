"""A program takes all heads of one token, so that they share its sines and cosines."""

import triton
import triton.language as tl

from .rows import chain


@triton.jit
def load_pairs(row, heads, first, second, inside, STEP: tl.constexpr):
    starts = row + heads * STEP
    return tl.load(starts + first, inside, 0.0).to(tl.float32), tl.load(starts + second, inside, 0.0).to(tl.float32)


@triton.jit
def normalize(x, y, x_weights, y_weights, eps, DIM: tl.constexpr):
    inverse = tl.rsqrt(tl.sum(x * x + y * y, 1) / DIM + eps)[:, None]
    return x * inverse * x_weights, y * inverse * y_weights


@triton.jit
def rotate_and_store(
    out,
    pages,
    kv_scales,
    q,
    k,
    v,
    q_stride,
    k_stride,
    v_stride,
    positions,
    slots,
    frequencies,
    rope_scale,
    q_weight,
    k_weight,
    eps,
    query_beta,
    HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS_BLOCK: tl.constexpr,
    TURNING: tl.constexpr,  # the pairs that RoPE turns
    QK_NORM: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    QUERY_PERIOD: tl.constexpr,  # of the queries' scaling by position; 0 for none
    STORES: tl.constexpr,  # the layer has keys and values of its own
    PAGE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, PAIRS_BLOCK)[None, :]
    turns, exists = pairs < TURNING, pairs < DIM // 2
    first, second = pairs, pairs + DIM // 2
    if TURNING < DIM // 2:  # the features that stay are paired too, and turn by no angle
        first, second = tl.where(turns, first, pairs + TURNING), tl.where(turns, pairs + TURNING, second)
    position = tl.load(positions + row)
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, turns, 0.0)
    cos, sin = tl.where(turns, tl.cos(angles) * rope_scale, 1.0), tl.sin(angles) * rope_scale
    slot = tl.load(slots + row).to(tl.int64)
    if QK_NORM:
        qx_weights, qy_weights = tl.load(q_weight + first, exists, 0.0), tl.load(q_weight + second, exists, 0.0)
    if QK_NORM and STORES:
        kx_weights, ky_weights = tl.load(k_weight + first, exists, 0.0), tl.load(k_weight + second, exists, 0.0)
    chain()

    heads, kv_heads = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, KV_HEADS_BLOCK)[:, None]
    in_q, in_kv = exists & (heads < HEADS), exists & (kv_heads < KV_HEADS)
    qx, qy = load_pairs(q + row * q_stride, heads, first, second, in_q, QUERY_STEP)
    if STORES:
        kx, ky = load_pairs(k + row * k_stride, kv_heads, first, second, in_kv, DIM)
        vx, vy = load_pairs(v + row * v_stride, kv_heads, first, second, in_kv, DIM)
    if QK_NORM:
        qx, qy = normalize(qx, qy, qx_weights, qy_weights, eps, DIM)
    if QUERY_PERIOD:
        factor = 1.0 + query_beta * tl.log(1.0 + (position // QUERY_PERIOD).to(tl.float32))
        qx, qy = qx * factor, qy * factor
    queries = out + (row * HEADS + heads) * DIM
    tl.store(queries + first, qx * cos - qy * sin, in_q)
    tl.store(queries + second, qy * cos + qx * sin, in_q)

    if STORES:
        if QK_NORM:
            kx, ky = normalize(kx, ky, kx_weights, ky_weights, eps, DIM)
        if VALUE_NORM:
            vx, vy = normalize(vx, vy, 1.0, 1.0, eps, DIM)
        keys = pages + ((slot // PAGE * KV_HEADS + kv_heads) * 2 * PAGE + slot % PAGE) * DIM
        in_kv &= slot >= 0
        kx, ky = kx * cos - ky * sin, ky * cos + kx * sin
        if pages.dtype.element_ty == tl.float8e4nv:  # the conversion saturates
            scales = kv_scales + 2 * tl.minimum(kv_heads, KV_HEADS - 1)
            k_inverse, v_inverse = 1.0 / tl.load(scales), 1.0 / tl.load(scales + 1)
            kx, ky, vx, vy = kx * k_inverse, ky * k_inverse, vx * v_inverse, vy * v_inverse
        tl.store(keys + first, kx, in_kv)
        tl.store(keys + second, ky, in_kv)
        tl.store(keys + PAGE * DIM + first, vx, in_kv)
        tl.store(keys + PAGE * DIM + second, vy, in_kv)
