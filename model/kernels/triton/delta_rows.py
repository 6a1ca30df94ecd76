"""Gated DeltaNet before and after its recurrence: the convolution, the gates, and the gated norm.

A state is a float32 matrix [key feature, value feature] for each value head, and then the history: the convolution's
latest inputs, [TAPS, channels]. Position p has the history's row p % TAPS, so a new token overwrites no row that it
needs, and programs that share channels do not race. A row of a journal is an `Entry` of ../delta_reference.py.
"""

import triton
import triton.language as tl

from .attention import find_sequence
from .rows import chain

LOG2_E = tl.constexpr(1.4426950408889634)
L2_EPS = tl.constexpr(1e-6)


@triton.jit
def silu(x):
    """exp2 and rsqrt are one instruction each, where exp and a division also check their ranges."""
    root = tl.rsqrt(1.0 + tl.exp2(-x * LOG2_E))
    return x * root * root


@triton.jit
def matrix_of(state, head, DIM: tl.constexpr):
    return state.to(tl.pointer_type(tl.float32)) + head * DIM * DIM


@triton.jit
def history_of(state, VALUE_HEADS: tl.constexpr, DIM: tl.constexpr):
    return (state + 4 * VALUE_HEADS * DIM * DIM).to(tl.pointer_type(tl.bfloat16))


@triton.jit
def entry_of(entry, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr):
    """Where rows of a journal have their updates, keys, inputs and decays."""
    keys = entry + 4 * KEY_HEADS * GROUP * DIM
    inputs = keys + 2 * KEY_HEADS * DIM
    decays = inputs + 2 * (2 + GROUP) * KEY_HEADS * DIM
    wide: tl.constexpr = tl.pointer_type(tl.float32)
    narrow: tl.constexpr = tl.pointer_type(tl.bfloat16)
    return entry.to(wide), keys.to(narrow), inputs.to(narrow), decays.to(wide)


@triton.jit
def qkv_place(vector, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Where the projection's output has a vector, in vectors. They are numbered queries first, then keys, then values.

    Interleaved, each key head has | q | k | GROUP of v | GROUP of z |.
    """
    if INTERLEAVED:
        head = vector - 2 * KEY_HEADS
        of_key_head = vector % KEY_HEADS * (2 + 2 * GROUP) + vector // KEY_HEADS
        vector = tl.where(head < 0, of_key_head, head // GROUP * (2 + 2 * GROUP) + 2 + head % GROUP)
    return vector


@triton.jit
def z_place(head, GROUP: tl.constexpr, INTERLEAVED: tl.constexpr):
    return head // GROUP * (2 + 2 * GROUP) + 2 + GROUP + head % GROUP if INTERLEAVED else head


@triton.jit
def load_gates(b, a, head, rate, dt_bias, mask, GROUP: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Beta, and log2 of the decay, from rows of the projections. Interleaved, each key head has | b's | a's |."""
    if INTERLEAVED:
        b, a = b + head // GROUP * GROUP, a + (head // GROUP + 1) * GROUP
    beta = tl.sigmoid(tl.load(b + head, mask, 0.0).to(tl.float32))
    x = tl.load(a + head, mask, 0.0).to(tl.float32) + dt_bias
    # Softplus. Where 1 + small would round most of `small` away, two terms of the logarithm's series are exact.
    small = tl.exp(-tl.abs(x))
    softplus = tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
    return beta, -rate * softplus * LOG2_E


@triton.jit
def find_rows(starts, lengths, sequences, block, ROWS: tl.constexpr):
    """A block's sequence, its first row, and the sequence's start and end. A block with no work has first >= end."""
    sequence = find_sequence(starts, sequences, block, 1, ROWS)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    first = start + (block - start // ROWS - sequence) * ROWS
    return sequence, tl.where((first >= start) & (tl.load(lengths + sequence) > 0), first, end), start, end


@triton.jit
def load_inputs(
    x,
    stride,
    history,
    rows,
    start,
    end,
    length,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
):
    """The convolution's inputs at `rows`. Those before `start` are in the history, and before position 0 are zeros."""
    positions = rows + (length - end)
    sources = tl.where(rows >= start, x + rows.to(tl.int64) * stride, history + positions % TAPS * CHANNELS)
    sources = tl.multiple_of(sources[:, None] + tl.arange(0, DIM)[None, :], [1, ALIGNMENT])
    return tl.load(sources, ((positions >= 0) & (rows < end))[:, None], 0.0)


@triton.jit
def convolve(
    vectors,  # [row, channel]: queries, keys and values, ready for the recurrence
    betas,  # [value head, row], as is the next
    decays,
    row_count,
    states,
    state_stride,
    table,  # for each sequence, the page of `states` to read and the one to write
    table_stride,
    starts,
    lengths,
    sequences,
    qkv,
    qkv_stride,
    b,
    b_stride,
    a,
    a_stride,
    taps,
    rates,
    dt_biases,
    journal,
    entry_words,  # of 32 bits; 0 if there is no journal
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # value heads to a key head
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # in bytes, of the rows of `qkv`
):
    """For one vector of ROWS rows: the convolution, SiLU, and the L2 norm or, beside a value, the head's gates."""
    VECTORS: tl.constexpr = (2 + GROUP) * KEY_HEADS
    CHANNELS: tl.constexpr = VECTORS * DIM
    vector = tl.program_id(0) % VECTORS
    sequence, first, start, end = find_rows(starts, lengths, sequences, tl.program_id(0) // VECTORS, ROWS)
    table += sequence * table_stride
    length, read, write = tl.load(lengths + sequence), tl.load(table), tl.load(table + 1)
    features, weights = tl.arange(0, DIM), ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + tap * CHANNELS + vector * DIM + features)[None, :],)
    chain()
    if first >= end:
        return

    # A thread takes a run of consecutive rows, so that it loads each input once for all the taps.
    x = qkv + qkv_place(vector, KEY_HEADS, GROUP, INTERLEAVED) * DIM
    history = history_of(states + read * state_stride, KEY_HEADS * GROUP, DIM) + vector * DIM
    runs, inputs = first + RUN * tl.arange(0, ROWS // RUN), ()
    for offset in tl.static_range(1 - TAPS, RUN):
        inputs += (
            load_inputs(x, qkv_stride, history, runs + offset, start, end, length, CHANNELS, DIM, TAPS, ALIGNMENT),
        )
    vectors += runs.to(tl.int64)[:, None] * CHANNELS + vector * DIM + features[None, :]
    _, noted_keys, noted_inputs, noted_decays = entry_of(journal, KEY_HEADS, GROUP, DIM)
    for offset in tl.static_range(RUN):
        total = tl.zeros([ROWS // RUN, DIM], tl.float32)
        for tap in tl.static_range(TAPS):
            total = tl.fma(inputs[offset + tap].to(tl.float32), weights[tap], total)
        total = silu(total)
        if vector < 2 * KEY_HEADS:
            total *= (tl.rsqrt(tl.sum(total * total, 1) + L2_EPS) * tl.where(vector < KEY_HEADS, DIM**-0.5, 1.0))[
                :, None
            ]
        inside = (runs + offset < end)[:, None]
        tl.store(vectors + offset * CHANNELS, total, inside)
        if entry_words != 0:
            places = (runs + offset)[:, None] * (2 * entry_words) + vector * DIM + features[None, :]
            tl.store(noted_inputs + places, inputs[offset + TAPS - 1], inside)
            tl.store(noted_keys - KEY_HEADS * DIM + places, total, inside & (vector // KEY_HEADS == 1))

    if vector >= 2 * KEY_HEADS:
        head, rows = vector - 2 * KEY_HEADS, first + tl.arange(0, ROWS)
        rate, dt_bias = tl.load(rates + head), tl.load(dt_biases + head)
        beta, decay = load_gates(
            b + rows * b_stride, a + rows * a_stride, head, rate, dt_bias, rows < end, GROUP, INTERLEAVED
        )
        tl.store(betas + head * row_count + rows, beta, rows < end)
        tl.store(decays + head * row_count + rows, decay, rows < end)
        tl.store(noted_decays + rows * entry_words + head, decay, (rows < end) & (entry_words != 0))

    # Only a sequence's first block reads the history, so that block may replace it.
    if (first == start) & (entry_words == 0):
        ages = tl.arange(0, TAPS_BLOCK)
        latest = load_inputs(
            x, qkv_stride, history, end - TAPS + 1 + ages, start, end, length, CHANNELS, DIM, TAPS, ALIGNMENT
        )
        tl.debug_barrier()
        history = history_of(states + write * state_stride, KEY_HEADS * GROUP, DIM) + vector * DIM
        places = (length + 1 + ages[:, None]) % TAPS
        tl.store(history + places * CHANNELS + features[None, :], latest, ages[:, None] < TAPS - 1)


@triton.jit
def gated_norm(
    out,
    head_count,  # of all rows together
    z,
    z_stride,
    weight,
    eps,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
):
    """Replaces HEADS of the heads in `out` by their RMSNorm times SiLU(z)."""
    heads, features = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, DIM)[None, :]
    weights = tl.load(weight + features)
    z += heads // (KEY_HEADS * GROUP) * z_stride + z_place(heads % (KEY_HEADS * GROUP), GROUP, INTERLEAVED) * DIM
    out += heads.to(tl.int64) * DIM
    chain()
    values = tl.load(out + features, heads < head_count, 0.0).to(tl.float32)
    gates = silu(tl.load(z + features, heads < head_count, 0.0).to(tl.float32))
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    tl.store(out + features, values * inverse_rms * weights * gates, heads < head_count)
