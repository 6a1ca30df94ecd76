"""Runs steps on one device. It owns the decoder, the cache, the graphs and the sampler, and sees no request."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cutlass_plans.runtime.tracing import span
from mirgemm.engine.capacity import Capacity
from mirgemm.engine.graphs import Graphs
from mirgemm.engine.kernels.unpack import BatchBuffers, unpack
from mirgemm.engine.sampler import Sampler
from mirgemm.engine.shapes import MOST_GRAPHED_ROWS, Shapes
from mirgemm.engine.speculation.drafting import Drafting
from mirgemm.engine.step import Draws, Logprobs, Outputs, Readout, Step
from mirgemm.engine.streams import Streams
from mirgemm.engine.tables import pages_for
from mirgemm.model.decoder import Decoder
from mirgemm.model.drafters import Drafter


class Worker:
    """Each step is `run`, then `sample`. Neither waits for the GPU."""

    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        use_graphs: bool,
        processed_logprobs: bool = False,
        drafter: Drafter | None = None,
    ) -> None:
        device, description, self._layout = decoder.device, decoder.description, capacity.layout
        self.streams, self.vocab_size, self._decoder = Streams(device), description.vocab_size, decoder
        self._graphs = Graphs(device) if use_graphs and self.streams.on_gpu else None
        self.shapes = Shapes(capacity.sequences, capacity.rows, self._graphs is not None, capacity.draws)
        self._memory = self._layout.allocate(capacity.slabs, device)
        self._cache = self._layout.views(self._memory)
        self._sampler = Sampler(capacity.draws * (2 if drafter else 1), self.streams, processed_logprobs)
        # Graphs read and write these three.
        sequences, pages = self.shapes.most_padded_sequences, pages_for(capacity.context)
        self._buffers = BatchBuffers.empty(len(self._cache), sequences, capacity.rows, pages, device)
        self._hidden = torch.empty(MOST_GRAPHED_ROWS, description.hidden_size, dtype=torch.bfloat16, device=device)
        self._logits = torch.empty(capacity.draws, self.vocab_size, dtype=torch.float32, device=device)
        self._outputs = Outputs()
        self._drafting = drafter and Drafting(
            drafter, decoder, self._cache, self._buffers, self._sampler.sampled, self._logits, self.streams
        )
        self.streams.follow_caller()  # whose stream is still writing the weights and the buffers

    def run(self, step: Step) -> None:
        """Launches the forward pass, up to the logits of the step's draws."""
        shape, decoder, self._outputs = step.shape, self._decoder, Outputs()
        for group, source, target in step.copies:
            self._layout.page(self._memory, group, target).copy_(self._layout.page(self._memory, group, source))
        if self._drafting and step.passes:
            self._outputs.drafts = self._drafting.draft(step.passes, self._launch)
        unpack(self.streams.upload(step.message), self._sampler.sampled, self._buffers, shape.sequences, step.longest)

        def forward() -> Tensor:
            batch, tap = self._buffers.batch(*shape), self._drafting.tap if self._drafting else None
            if shape.draws_from_every_row:
                return decoder.logits(decoder.forward(batch, self._cache, None, tap), out=self._logits[: shape.rows])
            return decoder.forward(batch, self._cache, self._hidden[: shape.rows] if step.graphed else None, tap)

        with span("decode" if shape.is_decode else "verify" if shape.verifies else "prefill"):
            hidden = self._launch(shape if step.graphed else None, forward)
            if not shape.draws_from_every_row:
                self._outputs.prompt_logprobs += [self._read_out(hidden, readout) for readout in step.readouts]
                if draws := len(step.draw_rows):
                    decoder.logits(hidden, self.streams.upload(step.draw_rows), self._logits[:draws])

    def sample(self, step: Step, draws: Draws | None) -> Outputs:
        if draws:
            with span("sample"):
                self._sampler.sample(self._logits[: len(draws.policies)], draws, self._outputs)
        self._outputs.wait = self.streams.mark()
        if self._drafting:
            self._drafting.absorb(step, self._launch)
        return self._outputs

    def sample_again(self, rows: list[int], draws: Draws) -> Outputs:
        """From rows of the latest step's logits that have not been edited."""
        outputs = Outputs()
        with span("sample"):
            self._sampler.sample(self._logits[self.streams.upload(np.array(rows))], draws, outputs)
        outputs.wait = self.streams.mark()
        return outputs

    @property
    def scratch(self) -> list[Tensor]:
        """The large tensors whose values an idle engine without a prefix cache does not need."""
        return [self._memory, self._logits, *([self._drafting.features] if self._drafting else [])]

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
            del self._decoder, self._memory, self._cache, self._buffers, self._hidden, self._logits, self._sampler
            self._drafting = None
        if self.streams.on_gpu:
            torch.cuda.empty_cache()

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
