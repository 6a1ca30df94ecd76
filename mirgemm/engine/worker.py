"""Runs steps on one device. It owns the decoder, the cache, the graphs and the sampler, and sees no request."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cutlass_plans.runtime.tracing import span
from mirgemm.engine.capacity import Capacity
from mirgemm.engine.graphs import Graphs
from mirgemm.engine.kernels.accept import accept
from mirgemm.engine.kernels.unpack import BatchBuffers, unpack
from mirgemm.engine.sampler import Sampler
from mirgemm.engine.shapes import MOST_GRAPHED_ROWS, Shapes
from mirgemm.engine.speculation.drafting import Drafting
from mirgemm.engine.step import Draws, Logprobs, Outputs, Readout, Shape, Step
from mirgemm.engine.streams import Streams
from mirgemm.engine.tables import pages_for
from mirgemm.model.batch import Batch
from mirgemm.model.decoder import Decoder
from mirgemm.model.drafters import Drafter
from mirgemm.model.journal import advance_states, empty_journals


class Worker:
    """Each step is `run`, `sample` and `conclude`. None of them waits for the GPU."""

    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        use_graphs: bool,
        processed_logprobs: bool = False,
        drafter: Drafter | None = None,
        speculates: bool = False,
    ) -> None:
        device, description, self._layout = decoder.device, decoder.description, capacity.layout
        self.streams, self.vocab_size, self._decoder = Streams(device), description.vocab_size, decoder
        self._graphs = Graphs(device) if use_graphs and self.streams.on_gpu else None
        self.shapes = Shapes(capacity.sequences, capacity.rows, self._graphs is not None, capacity.draws)
        self._memory = self._layout.allocate(capacity.slabs, device)
        self._cache = self._layout.views(self._memory)
        self._sampler = Sampler(self.streams, processed_logprobs)
        # The next step reads these two before the host has seen them. Drafts follow the draws, and keep nothing.
        self._sampled, self._kept = torch.zeros(2, 2 * capacity.draws, dtype=torch.int32, device=device)
        # Graphs read and write these four.
        sequences, pages = self.shapes.most_padded_sequences, pages_for(capacity.context)
        self._buffers = BatchBuffers.empty(len(self._cache), sequences, capacity.rows, pages, device)
        self._hidden = torch.empty(MOST_GRAPHED_ROWS, description.hidden_size, dtype=torch.bfloat16, device=device)
        self._logits = torch.empty(capacity.draws, self.vocab_size, dtype=torch.float32, device=device)
        self._journals = empty_journals(description, capacity.draws, device) if speculates else {}
        self._outputs = Outputs()
        self._drafting = drafter and Drafting(
            drafter, decoder, self._cache, self._buffers, self._sampled, self._logits, self.streams
        )
        self.streams.follow_caller()  # whose stream is still writing the weights and the buffers

    def run(self, step: Step) -> None:
        """Launches the forward pass, up to the logits of the step's draws."""
        shape, decoder, self._outputs = step.shape, self._decoder, Outputs()
        for group, source, target in step.copies:
            self._layout.page(self._memory, group, target).copy_(self._layout.page(self._memory, group, source))
        kept = self._kept if step.follows_round else None
        if self._drafting:
            self._drafting.draft(step.passes, kept, self._launch)
        unpack(self.streams.upload(step.message), self._sampled, self._buffers, shape.sequences, step.longest, kept)
        with span("decode" if shape.is_decode else "verify" if shape.verifies else "prefill"):
            if shape.rows > MOST_GRAPHED_ROWS and not (shape.draws_from_every_row or step.readouts or self._drafting):
                return self._run_for_draws(step)
            hidden = self._launch(shape if step.graphed else None, partial(self._forward, shape, step.graphed))
            if not shape.draws_from_every_row:
                self._outputs.prompt_logprobs += [self._read_out(hidden, readout) for readout in step.readouts]
                if draws := len(step.draw_rows):
                    decoder.logits(hidden, self.streams.upload(step.draw_rows), self._logits[:draws])

    def record_ahead(self, sequences: int) -> None:
        """Records one of the graphs that a batch of so many will want as it dwindles, if any is missing."""
        if self._graphs:
            shapes = (self.shapes.choose(count, count, 0)[0] for count in range(1, sequences + 1))
            if shape := next((each for each in shapes if each not in self._graphs), None):
                self._graphs.record(shape, partial(self._forward, shape, True))

    def sample(self, step: Step, draws: Draws | None) -> Outputs:
        """Draws the tokens. In a round it also counts the drafts that equal them."""
        if draws:
            with span("sample"):
                logits = self._logits[: len(draws.policies)]
                self._sampler.sample(logits, draws, self._outputs, self._sampled, self._buffers.tokens)
        return self._hand_over(step, self._outputs)

    def sample_again(self, step: Step, rows: list[int], draws: Draws) -> Outputs:
        """Replaces the draws of some rows of a round, whose logits have not been edited, and counts again."""
        outputs, places = Outputs(), self.streams.upload(np.array(rows))
        with span("sample"):
            sampled = self._sampled.new_empty(len(rows))
            self._sampler.sample(self._logits[places], draws, outputs, sampled, self._buffers.tokens)
            self._sampled[places] = sampled
        return self._hand_over(step, outputs)

    def conclude(self, step: Step) -> None:
        """Once the draws are final, recurrent states take the kept drafts, and a drafter's cache the step's rows."""
        if (shape := step.shape).verifies and self._journals:
            with span("replay"):
                key = ("replay", shape.sequences) if step.graphed else None
                self._launch(key, lambda: advance_states(self._decoder, self._batch(shape), self._cache, self._kept))
        if self._drafting:
            self._drafting.absorb(step, self._launch)

    @property
    def scratch(self) -> list[Tensor]:
        """The large tensors whose values an idle engine without a prefix cache does not need."""
        features = [self._drafting.features] if self._drafting else []
        return [self._memory, self._logits, *self._journals.values(), *features]

    def forget_graphs(self) -> None:
        """Before any tensor moves. Each is recorded again when its shape next occurs."""
        if self._graphs:
            self._graphs.close()
            self._graphs = Graphs(self.streams.device)

    def close(self) -> None:
        """Frees the GPU's memory, even if a traceback still refers to this worker."""
        try:
            self.streams.drain()
        finally:
            if self._graphs:
                self._graphs.close()
            del self._decoder, self._memory, self._cache, self._buffers, self._hidden, self._logits, self._journals
            del self._sampled, self._kept
            self._drafting = None
        if self.streams.on_gpu:
            torch.cuda.empty_cache()

    def _forward(self, shape: Shape, graphed: bool) -> Tensor:
        """The logits if every row draws, and else the hidden states."""
        decoder, batch, tap = self._decoder, self._batch(shape), self._drafting.tap if self._drafting else None
        if shape.draws_from_every_row:
            return decoder.logits(decoder.forward(batch, self._cache, None, tap), out=self._logits[: shape.rows])
        return decoder.forward(batch, self._cache, self._hidden[: shape.rows] if graphed else None, tap)

    def _run_for_draws(self, step: Step) -> None:
        """A long step of which nothing is read but the rows that draw."""
        rows = self.streams.upload(step.draw_rows)
        hidden = self._decoder.forward(self._batch(step.shape), self._cache, rows=rows)
        if len(rows):
            self._decoder.logits(hidden, out=self._logits[: len(rows)])

    def _batch(self, shape: Shape) -> Batch:
        batch = self._buffers.batch(*shape)
        return replace(batch, journals=self._journals) if shape.verifies else batch

    def _hand_over(self, step: Step, outputs: Outputs) -> Outputs:
        if count := step.round_sequences:
            outputs.kept, buffers = self.streams.mailbox(count, dtype=torch.int32), self._buffers
            accept(self._kept, outputs.kept, buffers.tokens, self._sampled, buffers.starts[: count + 1], step.forced)
        outputs.wait = self.streams.mark()
        return outputs

    def _launch(self, key: Hashable | None, work: Callable[[], Any]) -> Any:
        """As the graph with this key, if it has one."""
        return self._graphs.run(key, work) if self._graphs and key is not None else work()

    def _read_out(self, hidden: Tensor, readout: Readout) -> list[Logprobs]:
        """A few rows at a time: a long prompt's logits would take gigabytes."""
        results, hidden = [], hidden[readout.rows]
        for first in range(0, len(hidden), len(self._logits)):
            rows = slice(first, first + len(self._logits))
            logits = self._decoder.logits(hidden[rows], out=self._logits[: len(hidden[rows])])
            if readout.out is not None:
                self.streams.borrow(readout.out)[rows] = logits
                continue
            counts = np.full(len(logits), 1 + min(readout.top_count, self.vocab_size), np.int32)
            results.append(self._sampler.score(logits, self.streams.upload(readout.following[rows]), counts))
        return results
