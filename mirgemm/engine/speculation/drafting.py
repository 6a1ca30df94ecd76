"""The worker's side of a drafter that is a model. Nothing here waits for the device."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cutlass_plans.runtime.tracing import span
from mirgemm.engine.kernels.draw import draw
from mirgemm.engine.kernels.filters import cutoffs
from mirgemm.engine.kernels.policy import POSITION_WORD, needs_cutoff
from mirgemm.engine.kernels.select import select
from mirgemm.engine.kernels.unpack import BatchBuffers, unpack
from mirgemm.engine.step import DraftPass, Shape, Step
from mirgemm.engine.streams import Streams
from mirgemm.model.batch import Batch
from mirgemm.model.cache import Cache
from mirgemm.model.decoder import Decoder
from mirgemm.model.drafters import DFlash, Drafter
from mirgemm.model.kernels.drafting import copy_rows

# Runs work as the graph with this key, if it has one.
Launch = Callable[[Hashable | None, Callable[[], object]], object]


class Drafting:
    """Drafts go to the second half of `sampled`, where the step that verifies them finds them."""

    def __init__(
        self,
        drafter: Drafter,
        target: Decoder,
        cache: Cache,
        buffers: BatchBuffers,
        sampled: Tensor,
        logits: Tensor,
        streams: Streams,
    ) -> None:
        self._drafter, self._target, self._streams = drafter, target, streams
        self._cache, self._buffers, self._sampled = cache[len(target.page_groups) :], buffers, sampled
        width, rows = target.description.hidden_size, len(buffers.tokens)
        # Graphs read and write these.
        self.features = logits.new_zeros(rows, len(drafter.taps) * width, dtype=torch.bfloat16)  # of the latest step
        self._carried = logits.new_zeros(len(logits), width, dtype=torch.bfloat16)
        self._head_tokens = drafter.head_tokens if isinstance(drafter, DFlash) else None
        self._logits = self._own_logits = logits
        if self._head_tokens is not None:
            self._own_logits = logits.new_empty(len(logits), len(self._head_tokens))
        self._draw_rows = np.zeros(0, np.int32)  # of the latest step

    def tap(self, layer: int, hidden: Tensor) -> None:
        self._drafter.tap(self._target, self.features, layer, hidden)

    def absorb(self, step: Step, launch: Launch) -> None:
        """After every step's draws: the drafter's cache takes the step's rows."""
        shape, self._draw_rows = step.shape, step.draw_rows
        if step.following is not None:
            tokens = self._streams.upload(step.following)
            drawn = self._sampled[(~tokens).clamp_(min=0)]
            torch.where(tokens < 0, drawn, tokens, out=self._buffers.tokens[: len(tokens)])

        def work() -> None:
            batch = self._batch(shape)
            if self._drafter.is_sequential and shape.draws_from_every_row:  # each row is followed by its own draw
                batch = replace(batch, tokens=self._sampled[: shape.rows])
            self._drafter.absorb(self._target, batch, self._cache, self.features[: shape.rows])

        with span("absorb"):
            launch(("absorb", shape) if step.graphed else None, work)

    def draft(self, passes: Sequence[DraftPass], kept: Tensor | None, launch: Launch) -> None:
        """`kept` is as for `unpack`."""
        first = len(self._logits)
        for each in passes:
            with span("draft"):
                self._forward(each, kept, launch)
                self._draw(each, self._sampled[first:])
            first += len(each.policies)

    def _forward(self, draft: DraftPass, kept: Tensor | None, launch: Launch) -> None:
        shape, upload = draft.shape, self._streams.upload
        if draft.sources is not None:
            rows = upload(self._draw_rows[draft.sources])
            copy_rows(self._carried[: draft.sequences], self.features, rows if kept is None else rows + kept[rows])
        unpack(upload(draft.message), self._sampled, self._buffers, shape.sequences, draft.longest, kept)

        def work() -> None:
            outputs = self._carried[: shape.rows], self._own_logits[: shape.rows]
            self._drafter.forward(self._target, self._batch(shape), self._cache, *outputs)

        launch(("draft", shape) if draft.graphed else None, work)

    def _draw(self, draft: DraftPass, sampled: Tensor) -> None:
        """With the noise that the target will use, so that the two agree as often as their logits do."""
        rows, drafter = len(draft.policies), self._drafter
        logits, policies = self._logits[:rows], self._streams.upload(draft.policies.view(np.int32).reshape(rows, -1))
        if draft.policies["scale"].any():
            torch.add(self._buffers.positions[:rows], drafter.lookahead, out=policies[:, POSITION_WORD])
        if self._head_tokens is not None:
            logits.fill_(-math.inf).index_copy_(1, self._head_tokens, self._own_logits[:rows])
        if isinstance(drafter, DFlash) and drafter.selector:
            blocks = self._buffers.tokens[:rows], self._buffers.starts[: draft.sequences + 1]
            select(logits, policies, self._carried[:rows], drafter.selector, *blocks, sampled)
        else:
            least = cutoffs(logits, policies) if needs_cutoff(draft.policies) else None
            draw(logits, policies, least, sampled, sampled.new_empty(rows))

    def _batch(self, shape: Shape) -> Batch:
        batch, first = self._buffers.batch(*shape), len(self._target.page_groups)
        return replace(batch, tables=batch.tables[first:], slots=batch.slots[first:])
