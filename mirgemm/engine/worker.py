"""Runs steps on one device. It owns the decoder, the cache, the graphs and the sampler, and sees no request."""

import numpy as np
import torch
from torch import Tensor

from cutlass_plans.runtime.tracing import span
from mirgemm.engine.capacity import Capacity
from mirgemm.engine.graphs import Graphs
from mirgemm.engine.kernels.unpack import BatchBuffers, unpack
from mirgemm.engine.sampler import Sampler
from mirgemm.engine.shapes import MOST_GRAPHED_ROWS, Shapes
from mirgemm.engine.step import Draws, Logprobs, Outputs, Readout, Step
from mirgemm.engine.streams import Streams
from mirgemm.engine.tables import pages_for
from mirgemm.model.decoder import Decoder


class Worker:
    """Each step is `run`, then `sample`. Neither waits for the GPU."""

    def __init__(
        self, decoder: Decoder, capacity: Capacity, use_graphs: bool, processed_logprobs: bool = False
    ) -> None:
        device, description, self._layout = decoder.device, decoder.description, capacity.layout
        self.streams, self.vocab_size, self._decoder = Streams(device), description.vocab_size, decoder
        self._graphs = Graphs(device) if use_graphs and self.streams.on_gpu else None
        self.shapes = Shapes(capacity.sequences, capacity.rows, self._graphs is not None)
        self._memory = self._layout.allocate(capacity.slabs, device)
        self._cache = self._layout.views(self._memory)
        self._sampler = Sampler(capacity.sequences, self.streams, processed_logprobs)
        # Graphs read and write these three.
        sequences, pages = self.shapes.most_padded_sequences, pages_for(capacity.context)
        self._buffers = BatchBuffers.empty(len(self._cache), sequences, capacity.rows, pages, device)
        self._hidden = torch.empty(MOST_GRAPHED_ROWS, description.hidden_size, dtype=torch.bfloat16, device=device)
        self._logits = torch.empty(capacity.sequences, self.vocab_size, dtype=torch.float32, device=device)
        self._outputs = Outputs()
        self.streams.follow_caller()  # whose stream is still writing the weights and the buffers

    def run(self, step: Step) -> None:
        """Launches the forward pass, up to the logits of the step's draws."""
        shape, decoder, self._outputs = step.shape, self._decoder, Outputs()
        for group, source, target in step.copies:
            self._layout.page(self._memory, group, target).copy_(self._layout.page(self._memory, group, source))
        unpack(self.streams.upload(step.message), self._sampler.sampled, self._buffers, shape.sequences, step.longest)

        def forward() -> Tensor:
            batch = self._buffers.batch(shape.sequences, shape.rows, shape.decodes)
            if shape.is_decode:
                return decoder.logits(decoder.forward(batch, self._cache), out=self._logits[: shape.rows])
            return decoder.forward(batch, self._cache, self._hidden[: shape.rows] if step.graphed else None)

        with span("decode" if shape.is_decode else "prefill"):
            hidden = self._graphs.run(shape, forward) if self._graphs and step.graphed else forward()
            if not shape.is_decode:
                self._outputs.prompt_logprobs += [self._read_out(hidden, readout) for readout in step.readouts]
                if draws := len(step.draw_rows):
                    decoder.logits(hidden, self.streams.upload(step.draw_rows), self._logits[:draws])

    def sample(self, draws: Draws | None) -> Outputs:
        if draws:
            with span("sample"):
                self._sampler.sample(self._logits[: len(draws.policies)], draws, self._outputs)
        self._outputs.wait = self.streams.mark()
        return self._outputs

    @property
    def scratch(self) -> list[Tensor]:
        """The large tensors whose values an idle engine without a prefix cache does not need."""
        return [self._memory, self._logits]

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
        if self.streams.on_gpu:
            torch.cuda.empty_cache()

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
