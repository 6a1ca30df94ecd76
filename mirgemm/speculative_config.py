"""The argument `speculative_config`, checked."""

import logging
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from cutlass_plans.weights import QUANTIZABLE
from mirgemm.model.choices import checked_choice
from mirgemm.sampling_params import is_integer

METHODS = ("ngram", "mtp", "dflash")
MOST_DRAFTS = 31

_OTHER_NAMES = {"qwen3_next_mtp": "mtp", "qwen3_5_mtp": "mtp", "dflash2": "dflash"}
_ONLY_FOR = {
    "model": ("dflash",),
    "revision": ("dflash",),
    "quantization": ("mtp", "dflash"),
    "prompt_lookup_min": ("ngram",),
    "prompt_lookup_max": ("ngram",),
}
_MOST = {"prompt_lookup_min": 16, "prompt_lookup_max": 16, "synthetic_acceptance_length": MOST_DRAFTS + 1}

_log = logging.getLogger("mirgemm")


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """None leaves a field to the method."""

    method: str
    num_speculative_tokens: int | None = None  # the most drafts of one sequence in a round
    model: str | os.PathLike[str] | None = None
    revision: str | None = None
    quantization: str | None = None  # of the drafter, while it is loaded
    prompt_lookup_min: int | None = None  # these two bound the tokens that must match
    prompt_lookup_max: int | None = None
    adaptive: bool = True
    synthetic_acceptance_length: int | None = None  # tokens that every round gives, right or not: for timing

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "SpeculativeConfig | None":
        if given is None:
            return None
        if not isinstance(given, Mapping):
            raise ValueError(
                f'speculative_config is {reprlib.repr(given)}; expected a dict like {{"method": "ngram"}}.'
            )
        given = {name: value for name, value in given.items() if value is not None}
        names = [field.name for field in fields(SpeculativeConfig)]
        for name in given.keys() - names:
            if (name, given[name]) != ("draft_tensor_parallel_size", 1):
                raise ValueError(f"speculative_config has the key {name!r}; expected only {', '.join(names)}.")
        method = str(given.get("method")).strip().lower()
        given["method"] = _OTHER_NAMES.get(method, method) if "method" in given else None
        config = SpeculativeConfig(**{name: given[name] for name in names if name in given})
        if config.synthetic_acceptance_length:
            _log.warning("With synthetic_acceptance_length, wrong drafts are kept: the output is good for timing only.")
        return config

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise self._refusal("method", f"one of {', '.join(METHODS)}")
        for name, methods in _ONLY_FOR.items():
            if getattr(self, name) is not None and self.method not in methods:
                raise self._refusal(name, f'none, since "{self.method}" has no use for it')
        if self.method == "dflash" and not self.model:
            raise self._refusal("model", "the drafter's folder or Hugging Face id")
        if self.quantization is not None:
            checked_choice("speculative_config: quantization", self.quantization, QUANTIZABLE)
        for name, most in ({"num_speculative_tokens": MOST_DRAFTS} | _MOST).items():
            if (value := getattr(self, name)) is not None and not (is_integer(value) and 1 <= value <= most):
                raise self._refusal(name, f"an integer from 1 to {most}")
        if not self.lookup_sizes:
            raise self._refusal("prompt_lookup_min", f"at most prompt_lookup_max, {self.prompt_lookup_max}")
        if not isinstance(self.adaptive, bool):
            raise self._refusal("adaptive", "True or False")

    @property
    def lookup_sizes(self) -> range:
        most = self.prompt_lookup_max or max(4, self.prompt_lookup_min or 0)
        return range(self.prompt_lookup_min or min(2, most), most + 1)

    def _refusal(self, name: str, expected: str) -> ValueError:
        return ValueError(f"speculative_config: {name} is {reprlib.repr(getattr(self, name))}; expected {expected}.")
