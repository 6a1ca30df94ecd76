"""A checkpoint's tokenizer.json, with the special tokens that its configs name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tokenizers

from mirgemm.model.checkpoint import Checkpoint, CheckpointError


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    special_tokens: Mapping[str, str]  # such as "bos_token": "<s>"

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Tokenizer | None":
        if checkpoint.folder is None or not (path := checkpoint.folder / "tokenizer.json").exists():
            return None
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises no narrower type
            raise CheckpointError(f"{path} cannot be read as a tokenizer: {error}") from None
        # Calibration often leaves its own settings in the file.
        backend.no_truncation()
        backend.no_padding()
        named = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            for name, value in checkpoint.json(file).items():
                text = value.get("content") if isinstance(value, Mapping) else value
                if name.endswith("_token") and isinstance(text, str):
                    named[name] = text
        return cls(backend, named)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError):
            raise ValueError("The text is not valid Unicode: it has a lone surrogate.") from None
        ids: list[int] = encoding.ids
        bos = self.special_tokens.get("bos_token")
        if add_special_tokens and bos and text.startswith(bos) and encoding.special_tokens_mask[0]:
            return ids[1:]  # the text had its own
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=True)
        return text

    def token_id(self, token: str | None) -> int | None:
        return self.backend.token_to_id(token) if token else None


class Detokenizer:
    """Text from tokens as they arrive, never half a character.

    A token's text depends on those before it (a leading space, the bytes of one character), so new tokens are decoded
    behind some `context`, whose own text is then taken off.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._decode, self._context = tokenizer.decode, list(context)
        self.pending: list[int] = []

    def read(self, final: bool = False) -> str:
        text = self._decode(self._context + self.pending)
        if text.endswith("\N{REPLACEMENT CHARACTER}") and not final:
            return ""
        known = self._decode(self._context)
        if not text.startswith(known):  # the context ended inside a character
            known = known.rstrip("\N{REPLACEMENT CHARACTER}")
        new = text[len(known) :] if text.startswith(known) else self._decode(self.pending)
        if new or not text:  # a special token has no text, and so would be no context
            self._context = self.pending
        self.pending = []
        return new
