"""Runs the decoder on the chunks that the scheduler chose."""

from array import array
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from mirgemm.engine.capacity import Capacity
from mirgemm.engine.graphs import Graphs, padded_rows
from mirgemm.engine.kernels.unpack import BatchBuffers, unpack
from mirgemm.engine.pages import pages_for
from mirgemm.engine.request import Request
from mirgemm.engine.scheduler import Chunk
from mirgemm.engine.transfer import Link
from mirgemm.model.batch import Batch
from mirgemm.model.cache import Layout
from mirgemm.model.decoder import Decoder


class Runner:
    """Owns the KV cache and the buffers that graphs read and write."""

    def __init__(self, decoder: Decoder, capacity: Capacity, link: Link, use_graphs: bool) -> None:
        self._decoder, self._link, self._most_sequences = decoder, link, capacity.sequences
        device, self._groups = link.device, len(capacity.pages)
        self._cache = [
            Layout([group]).views(Layout([group]).allocate(count, device))[0]
            for group, count in zip(decoder.page_groups, capacity.pages, strict=True)
        ]
        self._buffers = BatchBuffers.empty(
            self._groups, capacity.sequences, capacity.rows, pages_for(capacity.context), device
        )
        vocab_size = decoder.description.vocab_size
        self._logits = torch.empty(capacity.sequences, vocab_size, dtype=torch.float32, device=device)
        self._graphs = Graphs() if use_graphs and link.on_gpu else None

    def decode(self, chunks: list[Chunk[Request]], sampled: Tensor) -> Tensor:
        """The logits after chunks of one token each. They are valid until the next call of any method."""
        rows = padded_rows(len(chunks), self._most_sequences) if self._graphs else len(chunks)
        self._send(chunks, sampled, padding=rows - len(chunks))

        def step() -> None:
            hidden = self._decoder.forward(self._buffers.batch(rows, rows), self._cache)
            self._decoder.logits(hidden, out=self._logits[:rows])

        if self._graphs:
            self._graphs.run(rows, step)
        else:
            step()
        return self._logits[: len(chunks)]

    def prefill(self, chunks: list[Chunk[Request]], sampled: Tensor) -> Tensor:
        """The hidden states of all rows of any chunks."""
        batch: Batch = self._buffers.batch(len(chunks), self._send(chunks, sampled))
        return self._decoder.forward(batch, self._cache)

    def logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        return self._decoder.logits(hidden, self._link.upload(np.array(rows, np.int32)), self._logits[: len(rows)])

    def logits_in_slices(self, hidden: Tensor) -> Iterator[Tensor]:
        """The logits of all rows, a few at a time: a long prompt's would take gigabytes."""
        for part in hidden.split(len(self._logits)):
            yield self._decoder.logits(part, out=self._logits[: len(part)])

    def _send(self, chunks: list[Chunk[Request]], sampled: Tensor, padding: int = 0) -> int:
        """Fills the buffers, through a message in the layout that `unpack` describes, and returns the rows."""
        tokens = array("i")
        for request, start, end, _ in chunks:
            if start == len(request.tokens):
                tokens.append(~request.sampled_row)
            else:
                tokens += request.tokens[start:end]
        tokens += array("i", [0]) * padding
        counts, nothing = [chunk.end - chunk.start for chunk in chunks] + [1] * padding, [0] * padding

        tables = [[chunk.sequence.tables[group] for chunk in chunks] for group in range(self._groups)]
        sizes = [size for group in tables for size in [len(table.pages) for table in group] + nothing]
        message = array("i", accumulate(counts, initial=0))
        message.extend([chunk.end for chunk in chunks] + nothing)
        for group in tables:
            message.extend([table.first for table in group] + nothing)
        message.extend(accumulate(sizes, initial=len(message) + len(sizes) + 1 + len(tokens)))
        message += tokens
        message.frombytes(b"".join([table.pages for group in tables for table in group]))

        uploaded = self._link.upload(np.frombuffer(message, np.int32))
        unpack(uploaded, sampled, self._buffers, len(counts), max(max(counts), max(sizes)))
        return len(tokens)
