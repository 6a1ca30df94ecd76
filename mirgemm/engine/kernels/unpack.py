"""Spreads one small message from the host into the tensors of a batch, which keep their addresses for graphs.

For S sequences and G page groups, the message is these int32 arrays, end to end:

    starts   [S + 1]      each sequence's first row
    lengths  [S]          the new tokens included; 0 for padding
    firsts   [G, S]       the index in the page table of the first page sent
    offsets  [G * S + 1]  where in the message those pages are
    tokens   [rows]       ~i stands for `sampled[i]`, which the host has not seen yet
    pages                 for a recurrent state, the one to read and the one to write
    origins  [S]          only with `kept`: 1 + the sequence's first row in the round before, or 0 if it had none

The step after a round is packed before the host knows how many drafts are kept, as if none were. `kept[i]` is that
number for the sequence whose first row was i. It is added to the sequence's length, and to the i of its token.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from cutlass_plans.weights import ceil_div
from mirgemm.engine.kernels.blocks import SOURCE
from mirgemm.model.batch import PAGE_TOKENS, Batch
from mirgemm.model.kernels.dispatch import with_reference

_BLOCK = 512
UNPACK = TritonFunction.of(
    f"{SOURCE}.unpack:unpack",
    "*i32 *i32 *i32 i32 *i32 *i32 *i32 *i32 *i32 i64 i64 *i32 i64",
    BLOCK=_BLOCK,
    PAGE=PAGE_TOKENS,
)


@dataclass(frozen=True)
class BatchBuffers:
    tokens: Tensor
    positions: Tensor
    starts: Tensor
    lengths: Tensor
    tables: Tensor  # [groups, sequences, pages]
    slots: Tensor  # [groups, rows]

    @classmethod
    def empty(cls, groups: int, sequences: int, rows: int, pages: int, device: torch.device) -> "BatchBuffers":
        rows, pages = rows + -rows % 4, pages + -pages % 4  # so that each group starts on 16 bytes
        shapes = (rows,), (rows,), (sequences + 1,), (sequences,), (groups, sequences, pages), (groups, rows)
        return cls(*(torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes))

    def batch(self, rows: int, sequences: int, decodes: int, verifies: bool = False) -> Batch:
        return Batch(
            tokens=self.tokens[:rows],
            positions=self.positions[:rows],
            starts=self.starts[: sequences + 1],
            lengths=self.lengths[:sequences],
            tables=self.tables[:, :sequences].unbind(),
            slots=self.slots[:, :rows].unbind(),
            decodes=decodes,
            verifies=verifies,
        )


def _reference(
    message: Tensor, sampled: Tensor, out: BatchBuffers, sequences: int, longest: int, kept: Tensor | None = None
) -> None:
    tables = len(out.tables) * sequences
    sizes = [sequences + 1, sequences, tables, tables + 1]
    starts, lengths, firsts, offsets, rest = message.split([*sizes, len(message) - sum(sizes)])
    rows = int(starts[-1])
    drawn = (~rest[:rows]).clamp(min=0)
    if kept is not None:
        origins = message[-sequences:]
        lengths, drawn = lengths + kept[origins - 1].where(origins > 0, 0), drawn + kept[drawn]
    owners = torch.repeat_interleave(starts.diff(), output_size=rows)
    positions = (torch.arange(rows, device=message.device) + (lengths - starts[1:])[owners]).clamp(min=0)
    out.starts[: sequences + 1], out.lengths[:sequences], out.positions[:rows] = starts, lengths, positions
    out.tokens[:rows] = torch.where(rest[:rows] < 0, sampled[drawn], rest[:rows])
    for index, (first, (start, end)) in enumerate(zip(firsts.tolist(), pairwise(offsets.tolist()), strict=True)):
        out.tables[index // sequences, index % sequences, first : first + end - start] = message[start:end]
    slots = out.tables[:, owners, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    out.slots[:, :rows] = slots.where(lengths[owners] > 0, -1)


@with_reference(_reference)
def unpack(
    message: Tensor, sampled: Tensor, out: BatchBuffers, sequences: int, longest: int, kept: Tensor | None = None
) -> None:
    """`longest` is the most rows, or pages of one group, that a sequence has in the message."""
    UNPACK.launch(
        (sequences, out.tables.shape[0], ceil_div(longest, _BLOCK)),
        *(message, sampled, kept, kept is not None, out.tokens, out.positions, out.starts, out.lengths),
        *(out.tables, out.tables.stride(0), out.tables.stride(1), out.slots, out.slots.stride(0)),
    )
