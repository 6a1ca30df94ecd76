"""The gated delta rule on tensor cores, a chunk of tokens at a time.

Let S be the state before a chunk, d[i] the decay from there through token i, and D[i, j] = d[i] / d[j] for j <= i.
Token i adds k[i] u[i]^T to the state, and each update u depends on those before it by a triangular system:

    U = (I + beta * D * strictly_lower(K K^T))^-1 beta (V - d K S)
    O = d Q S + (D * Q K^T) U
    S = d[last] S + K^T (D[last] U)

`solve_chunks` makes the two square matrices, which need no state, for all chunks at once. `scan_chunks` then carries
the state through a sequence's chunks in turn.
"""

import triton
import triton.language as tl

from .delta_rows import find_rows, matrix_of
from .rows import chain


@triton.jit
def inverse_of_unit_lower(lower, LEVELS: tl.constexpr):
    """(I + lower)^-1, by doubling the diagonal blocks: [[A, 0], [C, B]]^-1 = [[A^-1, 0], [-B^-1 C A^-1, B^-1]].

    This is as stable as substitution, where the series I - L + L^2 - ... overflows on a repeated key. No entry exceeds
    1, so float16 has the range. Entry (i, j) is in the C of the level that is the highest bit in which i and j differ.
    """
    differing = tl.arange(0, 1 << LEVELS)[:, None] ^ tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, -lower, 0.0)).to(tl.float16)
    lower = lower.to(tl.float16)
    for level in tl.static_range(1, LEVELS):
        corners = tl.where(differing >> level == 1, lower, 0.0).to(tl.float16)
        inverse -= tl.dot(tl.dot(inverse, corners).to(tl.float16), inverse).to(tl.float16)
    return inverse.to(tl.float32)


@triton.jit
def solve_chunks(
    squares,  # [value head, row, 2, CHUNK]: a row of the matrix that gives U, and one of D * Q K^T
    vectors,
    betas,
    decays,  # each row's log2 is replaced by the sum since the start of its chunk, which is that of d
    row_count,
    starts,
    lengths,
    sequences,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LEVELS: tl.constexpr,  # log2 of a chunk's tokens
):
    CHUNK: tl.constexpr = 1 << LEVELS
    head, block = tl.program_id(0) % (KEY_HEADS * GROUP), tl.program_id(0) // (KEY_HEADS * GROUP)
    _, first, _, end = find_rows(starts, lengths, sequences, block, CHUNK)
    chain()
    if first >= end:
        return

    tokens = tl.arange(0, CHUNK)
    i, j, inside = tokens[:, None], tokens[None, :], tokens < end - first
    vectors += first.to(tl.int64) * (2 + GROUP) * KEY_HEADS * DIM + head // GROUP * DIM
    queries = vectors + i * (2 + GROUP) * KEY_HEADS * DIM + tl.arange(0, DIM)[None, :]
    q, k = tl.load(queries, inside[:, None], 0.0), tl.load(queries + KEY_HEADS * DIM, inside[:, None], 0.0)
    at = head.to(tl.int64) * row_count + first
    beta, log_d = tl.load(betas + at + tokens, inside, 0.0), tl.cumsum(tl.load(decays + at + tokens, inside, 0.0))
    between = tl.where(i >= j, tl.exp2(log_d[:, None] - log_d[None, :]), 0.0)
    squares += at * 2 * CHUNK + i * 2 * CHUNK + j
    tl.store(squares + CHUNK, tl.dot(q, tl.trans(k)) * between, inside[:, None])
    lower = tl.where(i > j, tl.dot(k, tl.trans(k)) * between * beta[:, None], 0.0)
    tl.store(squares, inverse_of_unit_lower(lower, LEVELS) * beta[None, :], inside[:, None])
    tl.debug_barrier()  # several warps read each decay
    tl.store(decays + at + tokens, log_d, inside)


@triton.jit
def scan_chunks(
    out,
    squares,
    vectors,
    decays,
    row_count,
    states,
    state_stride,
    table,
    table_stride,
    starts,
    lengths,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,  # the value features of one program
):
    """Everything is transposed, [value feature, ...], so that each result stays in registers as the next A operand."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = (2 + GROUP) * KEY_HEADS * DIM
    sequence, feature = tl.program_id(0) // (HEADS * DIM // VALUES), tl.program_id(0) % (HEADS * DIM // VALUES) * VALUES
    start, end, length = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(lengths + sequence)
    if length == 0:
        chain()
        return

    head, tokens, keys, values = feature // DIM, tl.arange(0, CHUNK), tl.arange(0, DIM), tl.arange(0, VALUES)
    matrix = matrix_of(states + tl.load(table + sequence * table_stride) * state_stride, head, DIM) + feature % DIM
    state = tl.load(matrix + values[:, None] + keys[None, :] * DIM, length > end - start, 0.0)
    chain()

    i, j = tokens[:, None], tokens[None, :]
    for first in range(start, end, CHUNK):
        row, inside = tl.cast(first, tl.int64), i < end - first
        at = head.to(tl.int64) * row_count + row
        queries = vectors + (row * CHANNELS + head // GROUP * DIM) + (i * CHANNELS + keys[None, :])
        q, k = tl.load(queries, inside, 0.0), tl.load(queries + KEY_HEADS * DIM, inside, 0.0)
        v = tl.load(
            vectors + (row * CHANNELS + 2 * KEY_HEADS * DIM + feature) + (i * CHANNELS + values[None, :]), inside, 0.0
        )
        square = squares + at * 2 * CHUNK + (i * 2 * CHUNK + j)
        solver, scores = tl.load(square, inside, 0.0), tl.load(square + CHUNK, inside, 0.0)
        log_d = tl.load(decays + at + tokens, tokens < end - first, 0.0)
        log_last = tl.load(decays + at + tl.minimum(end - first, CHUNK) - 1)
        d = tl.exp2(log_d)[None, :]

        rounded = state.to(tl.bfloat16)
        recalled = (tl.dot(rounded, tl.trans(k)) * -d).to(tl.bfloat16)
        result = tl.dot(rounded, tl.trans(q)) * d
        # As the operand of a dot of its own, V is prefetched into shared memory and takes no registers.
        updates = tl.dot(recalled, tl.trans(solver), tl.dot(tl.trans(v), tl.trans(solver)))
        result = tl.dot(updates.to(tl.bfloat16), tl.trans(scores), result)
        targets = out + (row * HEADS * DIM + feature) + (i * HEADS * DIM + values[None, :])
        tl.store(targets, tl.trans(result.to(tl.bfloat16)), inside)
        updates *= tl.exp2(log_last - log_d)[None, :]
        state = tl.dot(updates.to(tl.bfloat16), k, state * tl.exp2(log_last))
    matrix = matrix_of(states + tl.load(table + sequence * table_stride + 1) * state_stride, head, DIM) + feature % DIM
    tl.store(matrix + values[:, None] + keys[None, :] * DIM, state)
