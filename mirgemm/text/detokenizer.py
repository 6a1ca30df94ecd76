"""Text from tokens as they arrive, never half a character.

It works on the tokens' bytes. tokenizers' `DecodeStream` garbles a whole run of byte tokens when one character in it is
cut, and takes quadratic time on a run of U+FFFD.
"""

from codecs import utf_8_decode
from collections.abc import Mapping, Sequence

from mirgemm.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 3  # a character that a prompt leaves unfinished has at most this many bytes


class Detokenizer:
    """`spellings` has the text of the special tokens that are not to vanish."""

    def __init__(self, tokenizer: Tokenizer, spellings: Mapping[int, str]) -> None:
        self._tokenizer, self._specials, self._spellings = tokenizer, tokenizer.specials, spellings
        self._unfinished = b""  # the first bytes of a character
        self.at_start = True

    def follow(self, prompt: Sequence[int]) -> None:
        """The text to come goes on from this prompt's."""
        for token in prompt[-_CONTEXT_TOKENS:]:
            self.read(token)
        self.at_start = False

    def read(self, token: int) -> str:
        if token in self._specials:
            return self.flush() + self._spellings[token] if token in self._spellings else ""
        if self.at_start:
            self.at_start, data = False, self._unfinished + self._tokenizer.first_bytes_of(token)
        else:
            data = self._unfinished + self._tokenizer.bytes_of(token)
        text, used = utf_8_decode(data, "replace")
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD, if the text ends inside a character."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
