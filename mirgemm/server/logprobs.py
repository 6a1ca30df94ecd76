"""Logprobs in OpenAI's two shapes."""

from codecs import getincrementaldecoder
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot be drawn; JSON has no infinity


class Vocabulary(Protocol):
    """An `LLM` or an `AsyncLLM`."""

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes: ...


def chat_logprobs(
    vocabulary: Vocabulary, tokens: Sequence[int], chosen: Sequence[float], top: Sequence[Mapping[int, float]]
) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = vocabulary.token_bytes(token)
        return {"token": _name(data), "logprob": _finite(logprob), "bytes": list(data)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in best.items()]}
        for token, logprob, best in zip(tokens, chosen, top, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Of one choice, whose text may come in several chunks."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self.offset = 0  # of the next token, in the choice's text
        self._vocabulary, self._skip_special_tokens = vocabulary, skip_special_tokens
        self._decode = getincrementaldecoder("utf-8")("replace").decode
        self._lists = self._empty()

    def add(
        self, tokens: Iterable[int], chosen: Iterable[float | None], top: Iterable[Mapping[int, float] | None]
    ) -> None:
        lists, token_bytes = self._lists, self._vocabulary.token_bytes
        for token, logprob, best in zip(tokens, chosen, top, strict=True):
            named: dict[str, float] = {}
            if logprob is not None:
                for each, value in [*(best or {}).items(), (token, logprob)]:
                    named.setdefault(_name(token_bytes(each)), _finite(value))
            lists["tokens"].append(_name(token_bytes(token)))
            lists["token_logprobs"].append(None if logprob is None else _finite(logprob))
            lists["top_logprobs"].append(named or None)
            lists["text_offset"].append(self.offset)
            self.offset += len(self._decode(token_bytes(token, self._skip_special_tokens)))

    def take(self) -> dict[str, list[Any]]:
        lists, self._lists = self._lists, self._empty()
        return lists

    @staticmethod
    def _empty() -> dict[str, list[Any]]:
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _name(data: bytes) -> str:
    """A token that is only part of a character is spelled in escapes, so that no two have the same name."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB
