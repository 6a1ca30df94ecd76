"""A request as the scheduler sees it: tokens, and how far they have been computed."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b

from mirgemm.engine.pages import PageTable
from mirgemm.model.batch import PAGE_TOKENS


class TokenSequence:
    """The scheduler runs a step ahead of the results, so `length` may count one token that `tokens` still lacks."""

    def __init__(self, prompt: Iterable[int], new_tokens: int) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = self.length = len(self.tokens)
        self.final_length = self.length + new_tokens
        self.computed = 0  # positions whose keys and values are in pages, or on their way there
        self.reusable = self.length - 1  # positions that may come from the prefix cache: no logits are wanted there
        self.finished = False
        self.tables: list[PageTable] = []
        self.published = 0  # pages offered to the prefix cache
        self.room = 0  # up to this length, decoding needs no change to the tables
        self._keys: list[bytes] = []

    @property
    def fully_scheduled(self) -> bool:
        """Whether no later step has work for it. The last token is sampled, but never fed back."""
        return self.length == self.final_length and self.computed >= max(self.length - 1, self.prompt_length)

    def page_keys(self, count: int) -> list[bytes]:
        """Keys for the first `count` pages at least. Each is a digest of all tokens up to that page's end."""
        keys = self._keys
        for index in range(len(keys), count):
            page = self.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
            keys.append(blake2b((keys[-1] if keys else b"") + page.tobytes(), digest_size=16).digest())
        return keys
