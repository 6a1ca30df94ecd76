"""How one request picks its tokens, and when it ends."""

import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

LogitsProcessor = Callable[[list[int], "Tensor"], "Tensor"]

GRAMMARS = "json_schema", "regex", "choice"
MAX_SAMPLES = 16_384
_LARGEST_BIAS = 1e30


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One request's policy.

    The order is: processors, biases, grammar, penalties, temperature, top-k, top-p, min-p. Tokens that tie at a
    boundary are all kept. Logprobs are the model's own, before any of this, unless `logprobs_mode` says otherwise.
    """

    max_tokens: int | None = 1024  # None fills the context
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 are off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0  # counts the prompt too
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # each generated token's, and those of this many likeliest tokens
    prompt_logprobs: int | None = None  # the same for the prompt
    prompt_logprobs_start: int = 0  # tokens before this one get None, so that the prefix cache may serve them
    json_schema: Mapping[str, Any] | str | None = None  # kept as JSON text
    regex: str | None = None
    logits_processors: Sequence[LogitsProcessor] = ()
    n: int = 1  # samples of the prompt. Each has a seed of its own, and the first has `seed`.
    min_tokens: int = 0  # before which no stop token is drawn, and no stop string counts
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)  # -inf rules a token out
    include_stop_str_in_output: bool = False
    choice: Sequence[str] | None = None  # the answer is one of these
    thinking_token_budget: int | None = None  # after so many tokens of reasoning, the model must answer
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        for name in ("max_tokens", "logprobs", "prompt_logprobs", "thinking_token_budget"):
            if getattr(self, name) is not None:
                self._number(name, int, "None or an integer of 0 or more", lambda value: value >= 0)
        if self.seed is not None:
            self._number("seed", int, "None or a 64-bit integer", lambda value: -(2**63) <= value < 2**64)
        self._number("prompt_logprobs_start", int, "an integer of 0 or more", lambda value: value >= 0)
        self._number("top_k", int, "a positive integer, or 0 or -1 for off", lambda value: value >= -1)
        self._number("temperature", float, "a finite number of 0 or more", lambda value: 0 <= value < math.inf)
        self._number("top_p", float, "above 0 and at most 1", lambda value: 0 < value <= 1)
        self._number("min_p", float, "between 0 and 1", lambda value: 0 <= value <= 1)
        self._number("repetition_penalty", float, "a finite number above 0", lambda value: 0 < value < math.inf)
        for name in ("presence_penalty", "frequency_penalty"):
            self._number(name, float, "a finite number", math.isfinite)
        self._items("stop", "strings that are not empty", lambda item: isinstance(item, str) and item != "")
        self._items("stop_token_ids", "token ids", lambda item: is_integer(item) and item >= 0)
        self._items("logits_processors", "callables", callable)
        self._keep("stop_token_ids", tuple(map(int, self.stop_token_ids)))
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise self._refusal(name, "True or False")
        self._number("n", int, f"an integer from 1 to {MAX_SAMPLES}", lambda value: 1 <= value <= MAX_SAMPLES)
        most = math.inf if self.max_tokens is None else self.max_tokens
        self._number("min_tokens", int, "an integer from 0 to max_tokens", lambda value: 0 <= value <= most)
        self._check_bias()
        self._check_structure()

    def _number(self, name: str, kind: type, expected: str, allowed: Callable[[Any], bool]) -> None:
        value = getattr(self, name)
        try:
            if not isinstance(value, bool) and isinstance(value, Integral if kind is int else Real) and allowed(value):
                return self._keep(name, kind(value))
        except OverflowError:  # an integer too large for a float
            pass
        raise self._refusal(name, expected)

    def _items(self, name: str, expected: str, allowed: Callable[[Any], bool]) -> None:
        """Keeps a tuple, also for None or a lone item."""
        value = () if getattr(self, name) is None else getattr(self, name)
        items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else (value,)
        if not all(map(allowed, items)):
            raise self._refusal(name, f"a list of {expected}")
        self._keep(name, items)

    def _check_bias(self) -> None:
        """Keeps a copy. Its keys may be digits, as they are in JSON."""
        if self.logit_bias is None:
            return
        refusal = self._refusal("logit_bias", "a dict from token ids to finite numbers or -inf")
        if not isinstance(self.logit_bias, Mapping):
            raise refusal
        kept = {}
        for token, bias in self.logit_bias.items():
            is_token = token.isdecimal() if isinstance(token, str) else is_integer(token) and token >= 0
            is_number = isinstance(bias, Real) and not isinstance(bias, bool)
            if not (is_token and is_number and (abs(bias) <= _LARGEST_BIAS or bias == -math.inf)):
                raise refusal
            kept[int(token)] = float(bias)
        self._keep("logit_bias", kept)

    def _check_structure(self) -> None:
        if self.regex is not None and not isinstance(self.regex, str):
            raise self._refusal("regex", "None or a string")
        if len(given := [name for name in GRAMMARS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"Give {given[0]} or {given[1]}, not both.")
        if self.choice is not None:
            if isinstance(self.choice, str):
                raise self._refusal("choice", "a list of strings")
            self._items("choice", "strings", lambda item: isinstance(item, str))
            if not self.choice:
                raise self._refusal("choice", "a list of one string or more")
        if self.json_schema is None:
            return
        try:
            schema = json.loads(self.json_schema) if isinstance(self.json_schema, str) else self.json_schema
            self._keep("json_schema", json.dumps({**schema}))
        except (TypeError, ValueError, RecursionError):
            raise self._refusal("json_schema", "a JSON schema, as a dict or as JSON text") from None

    def _keep(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _refusal(self, name: str, expected: str) -> ValueError:
        return ValueError(f"{name} must be {expected}, not {reprlib.repr(getattr(self, name))}.")


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
