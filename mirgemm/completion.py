"""What a request gives back: whole, or piece by piece."""

from dataclasses import dataclass, field
from typing import Literal

from mirgemm.text.reply import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One sample of a request. The first stands for the request, and has all of them in `outputs`."""

    text: str  # without the stop token or stop string; empty if the checkpoint has no tokenizer
    reasoning: str | None = None  # what a chat model set apart from its answer
    finish_reason: FinishReason
    token_ids: list[int]  # everything generated, the reasoning and the stop token included
    prompt_token_ids: list[int] = field(repr=False)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)  # likeliest first
    # These two have an entry for each token of the prompt. The first is None: nothing predicts that token.
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float] | None] | None = field(default=None, repr=False)
    index: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_reason: str | int | None = None  # the stop string, or the one of stop_token_ids, that ended it
    num_reasoning_tokens: int = field(default=0, repr=False)  # of `token_ids`
    # These two say how it was asked for and computed, so equal results may differ in them.
    prompt: str | None = field(default=None, repr=False, compare=False)  # as text, after the chat template
    num_cached_tokens: int = field(default=0, repr=False, compare=False)
    other_samples: tuple["Completion", ...] = field(default=(), repr=False)

    @property
    def outputs(self) -> list["Completion"]:
        return [self, *self.other_samples]

    @property
    def cumulative_logprob(self) -> float | None:
        return None if self.logprobs is None else sum(self.logprobs)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What is new in one sample of a stream. A sample's deltas join to its `Completion`."""

    index: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each of them whole
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    finish_reason: FinishReason | None = None  # in the sample's last delta
    stop_reason: str | int | None = None
    num_reasoning_tokens: int = field(default=0, repr=False)
    # The rest are in the sample's first delta alone.
    prompt_token_ids: list[int] | None = field(default=None, repr=False)
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float] | None] | None = field(default=None, repr=False)
    num_cached_tokens: int | None = field(default=None, repr=False)
