"""The messages between callers and the engine. Neither side changes one that it has sent."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from mirgemm.sampling_params import SamplingParams


class Constraint(Protocol):
    """Says which tokens one sample may draw next. It belongs to the engine's thread once its request is sent."""

    @property
    def active(self) -> bool:
        """Whether the next token is constrained."""

    @property
    def is_slow(self) -> bool:
        """Whether its masks take so long that no step should wait for them."""

    def prepare(self) -> bool:
        """Starts on the next token's mask on another thread, and returns whether it is ready."""

    def accept(self, token: int) -> bool:
        """Takes every token that is kept, and returns whether the answer is complete."""

    @staticmethod
    def masks(constraints: Sequence[Any]) -> np.ndarray:
        """int32 [constraints, words]: bit t % 32 of word t // 32 says whether token t may come next."""


@dataclass(frozen=True, eq=False)
class Request:
    """`params.n` samples of one prompt. Its sender has checked it: the tokens are in range, and the lengths fit."""

    prompt: Sequence[int]
    new_tokens: int
    params: SamplingParams
    seed: int = 0
    stop_tokens: Set[int] = frozenset()
    constraints: Sequence[Constraint] = ()  # one for each sample, or none
    incremental: bool = False  # whether each step's tokens are sent, or only all of them at the end
    shared_prefix: int = 0  # tokens with which other prompts are likely to begin, such as a system message
    prompt_logits: Tensor | None = None  # [prompt, vocabulary], to be filled


class Scores(NamedTuple):
    """For each position, the logprob of its token, and those of the likeliest tokens."""

    chosen: list[float]
    top: list[dict[int, float]]


class Update(NamedTuple):
    """What is new for one sample. The last has a `finish_reason`, or an `error`, which ends the whole request."""

    request: Request
    sample: int = 0
    token_ids: Sequence[int] = ()
    scores: Scores | None = None
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0
    prompt_scores: Scores | None = None  # in the first update of sample 0, from the prompt's second token on
    error: BaseException | None = None


Receiver = Callable[[list[Update]], object]  # called on the engine's thread, at most once a step: it must not wait
