"""A checkpoint's tokenizer.json, with the tokens that its configs add and name."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import tokenizers

from mirgemm.model.checkpoint import Checkpoint, CheckpointError

_ADDED_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_CHARACTERS_A_TOKEN = 8  # more than ordinary text has, so that a prompt that fits is encoded only once
_CUT_TOKENS = 256  # more tokens than cutting a text in two can add

# A byte-level vocabulary writes a printable byte as itself, and the other bytes, in order, from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_log = logging.getLogger("mirgemm")


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    special_tokens: Mapping[str, str]  # such as "bos_token": "<s>"
    _bytes: dict[int, bytes] = field(default_factory=dict, repr=False, compare=False)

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
        config = checkpoint.json("tokenizer_config.json")
        _add_tokens(backend, _added_tokens(config), checkpoint.description.vocab_size)
        named = {}
        for name, value in [*checkpoint.json("special_tokens_map.json").items(), *config.items()]:
            text = value.get("content") if isinstance(value, Mapping) else value
            if name.endswith("_token") and isinstance(text, str):
                named[name] = text
        return cls(backend, named)

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """A text of far more than `limit` tokens is refused after only its beginning has been read."""
        if limit is not None:
            size = _CHARACTERS_A_TOKEN * (limit + _CUT_TOKENS)
            while size < len(text):
                if len(self._encoding(text[:size], add_special_tokens=False)) > limit + _CUT_TOKENS:
                    raise ValueError(
                        f"The prompt has {len(text)} characters and more than {limit} tokens, "
                        f"and max_model_len is {limit}."
                    )
                size *= 2
        encoding = self._encoding(text, add_special_tokens)
        ids: list[int] = encoding.ids
        bos = self.special_tokens.get("bos_token")
        if add_special_tokens and bos and text.startswith(bos) and encoding.special_tokens_mask[0]:
            return ids[1:]  # the text had its own
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        hidden = self.specials if skip_special_tokens else {}
        shown = [token for token in ids if token not in hidden]
        parts = [*map(self.first_bytes_of, shown[:1]), *map(self.bytes_of, shown[1:])]
        return b"".join(parts).decode(errors="replace")

    def token_id(self, token: str | None) -> int | None:
        return self.backend.token_to_id(token) if token else None

    @cached_property
    def added(self) -> dict[int, tokenizers.AddedToken]:
        """The tokens that are matched whole, special or not."""
        return dict(self.backend.get_added_tokens_decoder())

    @cached_property
    def specials(self) -> dict[int, str]:
        return {token: each.content for token, each in self.added.items() if each.special}

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character. An id beyond the vocabulary adds nothing."""
        if (known := self._bytes.get(token)) is None:
            # A decoder treats a text's first token apart, so this one is decoded behind another.
            anchor, length = self._anchor
            known = self._bytes[token] = self._as_bytes(token, self.backend.decode([anchor, token], False)[length:])
        return known

    def first_bytes_of(self, token: int) -> bytes:
        """The same at a text's beginning, where SentencePiece drops a space."""
        return self._as_bytes(token, self.backend.decode([token], False))

    @cached_property
    def _anchor(self) -> tuple[int, int]:
        """A token of plain letters or digits, and the length of its text."""
        texts = ((token, self.backend.decode([token])) for token in range(self.backend.get_vocab_size()))
        token, text = next((each for each in texts if each[1].isalnum()), (0, self.backend.decode([0], False)))
        return token, len(text)

    def _as_bytes(self, token: int, text: str) -> bytes:
        """The library gives U+FFFD for part of a character. The token's name in the vocabulary has the bytes."""
        if "\N{REPLACEMENT CHARACTER}" in text:
            name = self.backend.id_to_token(token) or ""
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()

    def _encoding(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        try:  # unlike `encode`, this lets other threads run
            return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        except (TypeError, UnicodeError):
            raise ValueError("The text is not valid Unicode: it has a lone surrogate.") from None


def _added_tokens(config: Mapping[str, object]) -> dict[int, tokenizers.AddedToken]:
    entries = config.get("added_tokens_decoder") or {}
    try:
        return {
            int(token): tokenizers.AddedToken(each["content"], **{f: each[f] for f in _ADDED_TOKEN_FLAGS if f in each})
            for token, each in entries.items()  # type: ignore[attr-defined]
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"tokenizer_config.json: added_tokens_decoder cannot be read: {error!r}") from None


def _add_tokens(backend: tokenizers.Tokenizer, added: Mapping[int, tokenizers.AddedToken], vocab_size: int) -> None:
    """The library numbers new tokens itself, so a gap before one is filled with special tokens."""
    present, size, new = backend.get_added_tokens_decoder(), backend.get_vocab_size(), []
    for token, each in sorted(added.items()):
        if (known := backend.token_to_id(each.content)) == token:
            if present.get(token) != each:
                new.append(each)
        elif known is None and size <= token < vocab_size:
            new += [*(tokenizers.AddedToken(f"<|unused {gap}|>", special=True) for gap in range(size, token)), each]
            size = token + 1
        else:
            _log.warning("tokenizer_config.json adds %r as token %d, which is not free: ignored", each.content, token)
    backend.add_tokens(new)
