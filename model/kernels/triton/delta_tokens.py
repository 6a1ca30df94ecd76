"""The gated delta rule a token at a time, in float32: the fused decode step, the deterministic scan and its replay."""

import triton
import triton.language as tl

from .delta_rows import L2_EPS, entry_of, history_of, load_gates, matrix_of, qkv_place, silu, z_place
from .rows import chain


@triton.jit
def earlier_taps(history, taps, position, channels, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """The convolution at `position`, without its newest input."""
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(TAPS - 1):
        inputs = tl.load(history + (position + tap + 1) % TAPS * CHANNELS + channels, position + tap + 1 >= TAPS, 0.0)
        total += inputs.to(tl.float32) * tl.load(taps + tap * CHANNELS + channels)
    return total


@triton.jit
def remember(history, new_history, inputs, position, channels, moves, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """Adds the newest inputs to the history. A state that moves to another page takes the earlier ones along."""
    tl.store(new_history + position % TAPS * CHANNELS + channels, inputs)
    if moves:
        for tap in tl.static_range(2, TAPS):
            place = (position + tap) % TAPS * CHANNELS + channels
            tl.store(new_history + place, tl.load(history + place, position + tap >= TAPS, 0.0))


@triton.jit
def delta_step(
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
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """All between the projections, for one value head of a sequence that decodes."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = (2 + GROUP) * KEY_HEADS * DIM
    sequence, head, features = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.arange(0, DIM)
    row, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
    table += sequence * table_stride
    position, read, write = tl.load(lengths + sequence) - 1, tl.load(table), tl.load(table + 1)
    old, new = states + read * state_stride, states + write * state_stride
    out += (row * HEADS + head) * DIM + features
    if position < 0:
        chain()
        tl.store(out, 0.0, end > row)  # rows of padding that are all alike choose the same few experts
        return

    # An earlier step wrote the state, so it is loaded while the projection is still running.
    cells = features[:, None] * DIM + features[None, :]
    state = tl.load(matrix_of(old, head, DIM) + cells, position > 0, 0.0)
    history, new_history = history_of(old, HEADS, DIM), history_of(new, HEADS, DIM)
    q_vector, k_vector, v_vector = head // GROUP, KEY_HEADS + head // GROUP, 2 * KEY_HEADS + head
    q_channels, k_channels, v_channels = q_vector * DIM + features, k_vector * DIM + features, v_vector * DIM + features
    q = earlier_taps(history, taps, position, q_channels, CHANNELS, TAPS)
    k = earlier_taps(history, taps, position, k_channels, CHANNELS, TAPS)
    v = earlier_taps(history, taps, position, v_channels, CHANNELS, TAPS)
    taps += (TAPS - 1) * CHANNELS
    q_tap, k_tap, v_tap = tl.load(taps + q_channels), tl.load(taps + k_channels), tl.load(taps + v_channels)
    weights, rate, dt_bias = tl.load(norm_weight + features), tl.load(rates + head), tl.load(dt_biases + head)
    chain()

    qkv += row * qkv_stride + features
    new_q = tl.load(qkv + qkv_place(q_vector, KEY_HEADS, GROUP, INTERLEAVED) * DIM)
    new_k = tl.load(qkv + qkv_place(k_vector, KEY_HEADS, GROUP, INTERLEAVED) * DIM)
    new_v = tl.load(qkv + qkv_place(v_vector, KEY_HEADS, GROUP, INTERLEAVED) * DIM)
    gate = tl.load(z + row * z_stride + z_place(head, GROUP, INTERLEAVED) * DIM + features).to(tl.float32)
    beta, decay = load_gates(b + row * b_stride, a + row * a_stride, head, rate, dt_bias, True, GROUP, INTERLEAVED)
    decay = tl.exp2(decay)
    q = silu(q + new_q.to(tl.float32) * q_tap)
    k = silu(k + new_k.to(tl.float32) * k_tap)
    # The three are rounded as they are in a prefill.
    v = silu(v + new_v.to(tl.float32) * v_tap).to(tl.bfloat16).to(tl.float32)
    q = (q * (tl.rsqrt(tl.sum(q * q) + L2_EPS) * DIM**-0.5)).to(tl.bfloat16).to(tl.float32)
    k = (k * tl.rsqrt(tl.sum(k * k) + L2_EPS)).to(tl.bfloat16).to(tl.float32)

    # The output comes from the old state and the update, so that its sums do not wait for the new state.
    update = beta * (v - decay * tl.sum(state * k[:, None], 0))
    result = decay * tl.sum(state * q[:, None], 0) + tl.sum(q * k) * update
    tl.store(matrix_of(new, head, DIM) + cells, state * decay + k[:, None] * update[None, :])
    tl.store(out, result * tl.rsqrt(tl.sum(result * result) / DIM + eps) * weights * silu(gate))

    remember(history, new_history, new_v, position, v_channels, read != write, CHANNELS, TAPS)
    if head % GROUP == 0:
        remember(history, new_history, new_q, position, q_channels, read != write, CHANNELS, TAPS)
        remember(history, new_history, new_k, position, k_channels, read != write, CHANNELS, TAPS)


@triton.jit
def scan_tokens(
    out,
    vectors,
    betas,
    decays,
    row_count,
    states,
    state_stride,
    table,
    table_stride,
    starts,
    lengths,
    journal,
    entry_words,  # of 32 bits; 0 if there is no journal
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,  # the value features of one program
    STAGES: tl.constexpr,
):
    """Every token takes the same instructions and the state is stored exactly, so no chunking changes a bit."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = (2 + GROUP) * KEY_HEADS * DIM
    sequence, feature = tl.program_id(0) // (HEADS * DIM // VALUES), tl.program_id(0) % (HEADS * DIM // VALUES) * VALUES
    start, end, length = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(lengths + sequence)
    if length == 0:
        chain()
        return

    head, keys, values = feature // DIM, tl.arange(0, DIM), tl.arange(0, VALUES)
    cells = keys[:, None] * DIM + feature % DIM + values[None, :]
    matrix = matrix_of(states + tl.load(table + sequence * table_stride) * state_stride, head, DIM)
    state = tl.load(matrix + cells, length > end - start, 0.0)
    chain()

    updates, _, _, _ = entry_of(journal, KEY_HEADS, GROUP, DIM)
    for row in tl.range(start, end, num_stages=STAGES):
        own = vectors + tl.cast(row, tl.int64) * CHANNELS
        q = tl.load(own + head // GROUP * DIM + keys).to(tl.float32)[:, None]
        k = tl.load(own + (KEY_HEADS + head // GROUP) * DIM + keys).to(tl.float32)[:, None]
        v = tl.load(own + 2 * KEY_HEADS * DIM + feature + values).to(tl.float32)
        beta, decay = tl.load(betas + head * row_count + row), tl.exp2(tl.load(decays + head * row_count + row))
        update = beta * tl.fma(-decay, tl.sum(state * k, 0), v)
        state = tl.fma(k, update[None, :], state * decay)
        tl.store(out + tl.cast(row, tl.int64) * HEADS * DIM + feature + values, tl.sum(state * q, 0))
        if entry_words != 0:
            tl.store(updates + row * entry_words + feature + values, update)
    if entry_words == 0:
        written = states + tl.load(table + sequence * table_stride + 1) * state_stride
        tl.store(matrix_of(written, head, DIM) + cells, state)


@triton.jit
def replay(
    kept,
    states,
    state_stride,
    table,
    table_stride,
    starts,
    lengths,
    journal,
    entry_words,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,  # the key features of one program
    SHARE: tl.constexpr,  # the channels of the history that it takes
):
    """A cell takes the same two operations as in `scan_tokens`, and there is no sum, so it gets the same bits."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = (2 + GROUP) * KEY_HEADS * DIM
    sequence, part = tl.program_id(1), tl.program_id(0)
    start, end, length = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(lengths + sequence)
    if length == 0:
        chain()
        return

    head, keys, values = part * KEYS // DIM, part * KEYS % DIM + tl.arange(0, KEYS), tl.arange(0, DIM)
    table += sequence * table_stride
    old, new = states + tl.load(table) * state_stride, states + tl.load(table + 1) * state_stride
    cells, first = keys[:, None] * DIM + values[None, :], length - (end - start)
    state = tl.load(matrix_of(old, head, DIM) + cells, first > 0, 0.0)
    chain()

    count = 1 + tl.load(kept + start)
    updates, own_keys, inputs, decays = entry_of(journal, KEY_HEADS, GROUP, DIM)
    channels, ages = part * SHARE + tl.arange(0, SHARE)[None, :], 1 + tl.arange(0, TAPS_BLOCK)[:, None]
    indices = count - ages  # among the kept rows; an earlier input comes from the old history
    places, inside = (first + indices + TAPS) % TAPS * CHANNELS + channels, (channels < CHANNELS) & (ages < TAPS)
    noted = tl.load(inputs + (start + indices) * (2 * entry_words) + channels, inside & (indices >= 0), 0.0)
    earlier = tl.load(history_of(old, HEADS, DIM) + places, inside & (indices < 0) & (first + indices >= 0), 0.0)

    for base in range(0, count, ROWS):
        for offset in tl.static_range(ROWS):  # so that their loads are in flight together
            row = start + tl.minimum(base + offset, count - 1)
            k = tl.load(own_keys + row * (2 * entry_words) + head // GROUP * DIM + keys[:, None]).to(tl.float32)
            # Loaded in the shape of the state, whose layout Triton would otherwise change to suit a single row.
            update = tl.load(updates + row * entry_words + head * DIM + tl.broadcast_to(values[None, :], KEYS, DIM))
            decay = tl.exp2(tl.load(decays + row * entry_words + head))
            state = tl.where(base + offset < count, tl.fma(k, update, state * decay), state)
    tl.store(matrix_of(new, head, DIM) + cells, state)
    tl.store(history_of(new, HEADS, DIM) + places, tl.where(indices >= 0, noted, earlier), inside)
