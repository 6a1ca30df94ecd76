"""From logits to tokens and logprobs, each row by its own policy. Nothing here waits for the device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mirgemm.engine.kernels.blocks import tamed
from mirgemm.engine.kernels.draw import draw
from mirgemm.engine.kernels.edits import bias, mask, penalize
from mirgemm.engine.kernels.filters import cutoffs
from mirgemm.engine.kernels.policy import SCALE_WORD, needs_cutoff
from mirgemm.engine.kernels.score import score
from mirgemm.engine.step import Draws, Logprobs, Outputs
from mirgemm.engine.streams import Streams


class Sampler:
    def __init__(self, streams: Streams, processed_logprobs: bool = False) -> None:
        self._streams, self._processed_logprobs = streams, processed_logprobs

    def sample(self, logits: Tensor, draws: Draws, outputs: Outputs, sampled: Tensor, inputs: Tensor) -> None:
        """Draws a token for each row into `outputs` and `sampled`, and may overwrite `logits`.

        `inputs` are the step's tokens, among which a round has its drafts.
        """
        upload = self._streams.upload
        edited = draws.processors or draws.bias or draws.mask or draws.penalize
        raw = logits.clone() if edited and draws.score_counts is not None and not self._processed_logprobs else logits
        for row, processor in draws.processors:
            try:
                if row not in outputs.errors:
                    _process(logits[row], processor)
            except BaseException as error:  # even an interrupt is its caller's alone
                outputs.errors[row] = error
        if draws.bias:
            bias(logits, *map(upload, draws.bias))
        if draws.mask:
            mask(logits, *map(upload, draws.mask))
        if draws.penalize:
            penalize(logits, inputs, *map(upload, draws.penalize))

        policies = upload(draws.policies.view(np.int32).reshape(len(logits), -1))
        least = cutoffs(logits, policies) if needs_cutoff(draws.policies) else None
        outputs.tokens = self._streams.mailbox(len(logits), dtype=torch.int32)
        draw(logits, policies, least, sampled, outputs.tokens)
        if draws.score_counts is not None:
            scored = _as_drawn(logits, policies, least) if self._processed_logprobs else raw
            outputs.logprobs = self.score(scored, sampled, draws.score_counts)

    def score(self, logits: Tensor, chosen: Tensor, counts: np.ndarray) -> Logprobs:
        shape = len(counts), int(counts.max())
        logprobs = Logprobs(*(self._streams.mailbox(*shape, dtype=dtype) for dtype in (torch.float32, torch.int32)))
        score(logits, chosen, self._streams.upload(counts), *logprobs)
        return logprobs


def _as_drawn(logits: Tensor, policies: Tensor, least: Tensor | None) -> Tensor:
    """The logits of the distribution that `draw` samples. A greedy row keeps a temperature of 1."""
    logits, scale = tamed(logits), policies[:, SCALE_WORD, None].view(torch.float32)
    if least is not None:
        logits.masked_fill_(logits < least[:, None], -math.inf)
    return logits.sub_(logits.amax(1, keepdim=True)).mul_(scale.where(scale > 0, 1))


def _process(row: Tensor, processor: Callable[[Tensor], object]) -> None:
    result = processor(row)
    if not isinstance(result, Tensor) or result.shape != row.shape:
        found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"A logits processor must return a tensor of shape {list(row.shape)}, not {found}.")
    if result is not row:
        row.copy_(result)
