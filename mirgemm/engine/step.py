"""A step as values: what the worker is told, and what it answers. None of them refers to a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Shape(NamedTuple):
    """All that the host's launches depend on, padding included. `Batch` says what they mean."""

    rows: int
    sequences: int
    decodes: int
    verifies: bool = False

    @property
    def is_decode(self) -> bool:
        return self.decodes == self.sequences

    @property
    def draws_from_every_row(self) -> bool:
        return self.is_decode or self.verifies


class Readout(NamedTuple):
    """Rows of a prompt whose logits are wanted: kept in `out`, or else turned into the logprobs of `following`."""

    rows: slice
    following: np.ndarray  # int32, the token after each row
    top_count: int
    out: Tensor | None


class DraftPass(NamedTuple):
    """A forward pass of a drafter, which draws a token for each row. The first four are as in `Step`."""

    shape: Shape
    graphed: bool
    message: np.ndarray
    longest: int
    policies: np.ndarray  # without their positions, which the GPU knows first
    sequences: int  # without the padding
    sources: np.ndarray | None = None  # the draws of the step before from whose features the sequences go on


@dataclass(frozen=True)
class Step:
    """One forward pass. It needs no token of the step before it, so it is launched while that one runs."""

    shape: Shape
    graphed: bool  # whether the shape is one of the few that get a graph
    message: np.ndarray  # the batch, in the layout of kernels/unpack.py
    longest: int  # the most rows, or pages of one group, that a sequence has in it
    copies: Sequence[tuple[int, int, int]]  # (group, source, target): pages to copy first, in this order
    readouts: Sequence[Readout]
    draw_rows: np.ndarray  # int32, the row from whose logits each token is drawn
    follows_round: bool = False  # one whose kept drafts only the GPU knows: the messages say whose they are
    round_sequences: int = 0  # if it verifies drafts; without the padding
    forced: int = 0  # see kernels/accept.py
    passes: Sequence[DraftPass] = ()  # that come first, and draw the drafts among its tokens
    following: np.ndarray | None = None  # int32, for a drafter that needs it: the token after each row, or ~ its draw


@dataclass(frozen=True)
class Draws:
    """How a step's tokens are drawn. The edits of the logits depend on the tokens of the step before."""

    policies: np.ndarray  # of kernels/policy.py, one for each draw
    score_counts: np.ndarray | None = None  # int32: 0 for no logprobs, else 1 and the number of likeliest tokens
    processors: Sequence[tuple[int, Callable[[Tensor], object]]] = ()  # each with its draw's index
    # The rest are the arguments of the functions with these names in kernels/edits.py.
    bias: tuple[np.ndarray, ...] = ()
    mask: tuple[np.ndarray, ...] = ()
    penalize: tuple[np.ndarray, ...] = ()


class Logprobs(NamedTuple):
    """[rows, 1 + n] each: the chosen token, then the n likeliest."""

    values: Tensor
    tokens: Tensor


@dataclass
class Outputs:
    """On the host, where the GPU writes them. They may be read once `wait` has returned."""

    wait: Callable[[], object] = lambda: None
    prompt_logprobs: list[list[Logprobs]] = field(default_factory=list)  # for each readout, in slices
    tokens: Tensor | None = None  # one for each draw
    logprobs: Logprobs | None = None
    kept: Tensor | None = None  # of a round: the number of drafts that each sequence keeps
    errors: dict[int, BaseException] = field(default_factory=dict)  # of logits processors, by draw
