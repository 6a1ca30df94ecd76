"""All of Gated DeltaNet between its projections for a few rows, in one launch. It writes a journal, and no state.

The rows are one chunk, with the algebra of delta_chunks.py.
"""

import triton
import triton.language as tl

from .delta_chunks import inverse_of_unit_lower
from .delta_rows import L2_EPS, entry_of, history_of, load_gates, load_inputs, matrix_of, qkv_place, silu, z_place
from .rows import chain


@triton.jit
def unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, 1) + L2_EPS)[:, None]


@triton.jit
def verify_block(
    out,
    states,
    state_stride,
    table,
    table_stride,
    starts,
    lengths,
    qkv,
    qkv_stride,
    b,
    b_stride,
    a,
    a_stride,
    taps,
    rates,
    dt_biases,
    z,
    z_stride,
    norm_weight,
    eps,
    journal,
    entry_words,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LEVELS: tl.constexpr,  # log2 of a sequence's most rows
    ALIGNMENT: tl.constexpr,  # in bytes, of the rows of `qkv`
):
    """A program takes one value head of one sequence."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = (2 + GROUP) * KEY_HEADS * DIM
    sequence, head, features = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, DIM)[None, :]
    start, end, length = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(lengths + sequence)
    if length == 0:
        chain()
        for row in range(start, end):  # rows of padding that are all alike choose the same few experts
            tl.store(out + (row * HEADS + head) * DIM + features, 0.0)
        return

    # An earlier step wrote the state, so it is loaded while the projection is still running.
    # The `where` here and that of `v` also keep Triton from converting layouts right after the loads, which is slower.
    old = states + tl.load(table + sequence * table_stride) * state_stride
    cells = tl.arange(0, DIM)[:, None] * DIM + features
    state = tl.where(length > end - start, tl.load(matrix_of(old, head, DIM) + cells), 0.0).to(tl.bfloat16)
    rate, dt_bias = tl.load(rates + head), tl.load(dt_biases + head)
    chain()

    tokens = tl.arange(0, 1 << LEVELS)
    rows, i, j = start + tokens, tokens[:, None], tokens[None, :]
    inside, entries = (rows < end)[:, None], rows[:, None] * entry_words
    spread = tl.broadcast_to(features, 1 << LEVELS, DIM)  # constants are loaded in the rows' layout, to need no barrier
    leads = inside & (head % GROUP == 0)  # among the heads that share a query and a key
    noted_updates, noted_keys, noted_inputs, noted_decays = entry_of(journal, KEY_HEADS, GROUP, DIM)
    vectors, convolved, newest = (head // GROUP, KEY_HEADS + head // GROUP, 2 * KEY_HEADS + head), (), ()
    for kind in tl.static_range(3):
        x = qkv + qkv_place(vectors[kind], KEY_HEADS, GROUP, INTERLEAVED) * DIM
        history, total = history_of(old, HEADS, DIM) + vectors[kind] * DIM, tl.zeros([1 << LEVELS, DIM], tl.float32)
        for tap in tl.static_range(TAPS):
            taken = rows + tap + 1 - TAPS
            inputs = load_inputs(x, qkv_stride, history, taken, start, end, length, CHANNELS, DIM, TAPS, ALIGNMENT)
            total = tl.fma(inputs.to(tl.float32), tl.load(taps + tap * CHANNELS + vectors[kind] * DIM + spread), total)
        convolved += (silu(total),)
        newest += (inputs,)
    beta, decay = load_gates(
        b + rows * b_stride, a + rows * a_stride, head, rate, dt_bias, rows < end, GROUP, INTERLEAVED
    )
    gates = tl.load(z + rows[:, None] * z_stride + z_place(head, GROUP, INTERLEAVED) * DIM + features, inside, 0.0)
    gates = silu(gates.to(tl.float32)) * tl.load(norm_weight + spread)
    q, k = (unit_length(convolved[0]) * DIM**-0.5).to(tl.bfloat16), unit_length(convolved[1]).to(tl.bfloat16)
    v = tl.where(inside, convolved[2], 0.0).to(tl.bfloat16).to(tl.float32)

    for kind in tl.static_range(3):
        places = noted_inputs + 2 * entries + vectors[kind] * DIM + features
        tl.store(places, newest[kind], inside if kind == 2 else leads)
    tl.store(noted_keys + 2 * entries + head // GROUP * DIM + features, k, leads)
    tl.store(noted_decays + rows * entry_words + head, decay, rows < end)

    log_d = tl.cumsum(decay)
    d, between = tl.exp2(log_d)[:, None], tl.where(i >= j, tl.exp2(log_d[:, None] - log_d[None, :]), 0.0)
    lower = tl.where(i > j, tl.dot(k, tl.trans(k)) * between * beta[:, None], 0.0)
    solver = inverse_of_unit_lower(lower, LEVELS) * beta[None, :]
    updates = tl.dot(solver, -d * tl.dot(k, state), tl.dot(solver, v))
    scores = tl.dot(q, tl.trans(k)) * between
    result = tl.dot(scores, updates, d * tl.dot(q, state))
    tl.store(noted_updates + entries + head * DIM + features, updates, inside)
    result *= tl.rsqrt(tl.sum(result * result, 1) / DIM + eps)[:, None] * gates
    tl.store(out + (rows[:, None] * HEADS + head) * DIM + features, result, inside)
