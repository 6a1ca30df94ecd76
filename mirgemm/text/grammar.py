"""Structured output: llguidance follows a JSON schema or a regular expression, and says which tokens may come next."""

from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from mirgemm.extras import require
from mirgemm.text.tokenizer import Tokenizer

# With free whitespace, a model can pad an answer for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One request's place in its grammar. `opener` may come first, to let the model reason before it answers."""

    def __init__(self, matcher: Any, words: int, opener: int | None) -> None:
        self.matcher, self.words, self.opener = matcher, words, opener

    @property
    def complete(self) -> bool:
        return bool(self.matcher.is_stopped())

    def accept(self, token: int) -> None:
        opener, self.opener = self.opener, None
        if token != opener and not self.matcher.consume_token(token):
            raise ValueError(f"The json_schema or regex cannot be followed: {self.matcher.get_error()}")


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        llguidance = require("llguidance", extra="structured")
        size = max(vocab_size, tokenizer.backend.get_vocab_size())
        vocabulary = llguidance.LLTokenizer(tokenizer.backend.to_str(), n_vocab=size, eos_token=sorted(eos_ids) or None)
        self._words = -(-size // 32)

        @lru_cache(maxsize=64)
        def start(json_schema: str | None, regex: str | None) -> Any:
            matchers = llguidance.LLMatcher
            if json_schema is None:
                matcher = matchers(vocabulary, matchers.grammar_from_regex(regex), log_level=0)
            else:
                grammar = matchers.grammar_from_json_schema(json_schema, defaults=_JSON_STYLE)
                matcher = matchers(vocabulary, grammar, log_level=0)
            matcher.compute_bitmask()  # shows a grammar that allows nothing
            if matcher.is_error():
                raise ValueError(f"{'json_schema' if regex is None else 'regex'} cannot be used: {matcher.get_error()}")
            return matcher

        self._start = start

    def new(self, json_schema: str | None, regex: str | None, opener: int | None) -> Grammar:
        return Grammar(self._start(json_schema, regex).deep_copy(), self._words, opener)


def token_masks(grammars: Sequence[Grammar]) -> np.ndarray:
    """int32 [grammars, words]: bit t % 32 of word t // 32 says whether token t may come next."""
    masks = np.empty((len(grammars), grammars[0].words), np.uint32)
    matchers = [(grammar.matcher, row) for row, grammar in enumerate(grammars)]
    _executor().unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks[0].nbytes, len(masks))
    for mask, grammar in zip(masks, grammars, strict=True):
        if grammar.opener is not None:
            mask[grammar.opener // 32] |= np.uint32(1 << grammar.opener % 32)
    return masks.view(np.int32)


@cache
def _executor() -> Any:
    return require("llguidance", extra="structured").LLExecutor()
