"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Completion:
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
