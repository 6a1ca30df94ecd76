"""A program takes BLOCK rows and BLOCK pages of one sequence in one page group. ../unpack.py has the layout."""

import triton
import triton.language as tl

from .blocks import wait


@triton.jit
def unpack(
    message,
    sampled,
    kept,
    has_kept,
    tokens,
    positions,
    starts,
    lengths,
    tables,
    group_stride,
    table_stride,
    slots,
    slots_stride,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
):
    wait()
    sequence, sequences = tl.program_id(0), tl.num_programs(0)
    group, groups = tl.program_id(1), tl.num_programs(1)
    items = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    firsts = message + 2 * sequences + 1
    offsets, table = firsts + groups * sequences, group * sequences + sequence
    start, end = tl.load(message + sequence), tl.load(message + sequence + 1)
    length = tl.load(message + sequences + 1 + sequence)
    if has_kept != 0:
        origin = tl.load(message + tl.load(offsets + groups * sequences) + sequence)
        length += tl.load(kept + origin - 1, origin > 0, 0)
    first, offset = tl.load(firsts + table), tl.load(offsets + table)

    page_count = tl.load(offsets + table + 1) - offset
    is_page = items < page_count
    pages = tl.load(message + offset + items, is_page)
    tl.store(tables + group * group_stride + sequence * table_stride + first + items, pages, is_page)

    rows = start + items
    is_row = rows < end
    position = tl.maximum(rows + length - end, 0)
    index = position // PAGE - first  # past the pages for padding, and for a state, which has no use for slots
    page = tl.load(message + offset + index, is_row & (index < page_count), 0)
    tl.store(slots + group * slots_stride + rows, tl.where(length > 0, page * PAGE + position % PAGE, -1), is_row)
    if group == 0:
        token = tl.load(offsets + groups * sequences + 1 + rows, is_row, 0)
        drawn = -1 - token
        drawn += tl.load(kept + drawn, (token < 0) & (has_kept != 0), 0)
        tl.store(tokens + rows, tl.where(token < 0, tl.load(sampled + drawn, token < 0, 0), token), is_row)
        tl.store(positions + rows, position, is_row)
        tl.store(starts + sequence + 1, end)
        tl.store(lengths + sequence, length)
