"""A sequence as the scheduler sees it: tokens, and how far they have been computed."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b
from typing import Self

from mirgemm.engine.tables import PageTable
from mirgemm.model.cache import PAGE_TOKENS

# A digest takes Python longer than all else that a cached page needs, so a run of pages shares one.
_RUN_PAGES = 8


class TokenSequence:
    """The scheduler runs a step ahead of the results, so `length` may count tokens that `tokens` still lacks."""

    def __init__(self, prompt: Iterable[int], new_tokens: int, shared_prefix: int = 0) -> None:
        self.tokens = array("i", array("I", prompt).tobytes())  # Python reads unsigned ones three times as fast
        self.prompt_length = self.length = len(self.tokens)
        self.final_length = self.length + new_tokens
        self.least_length = self.length  # that it is sure to reach, unless it is cancelled
        self.shared_prefix = shared_prefix  # tokens with which other prompts are likely to begin
        self.forks: list[Self] = []  # other samples of the prompt, which join once it has been computed
        self.computed = 0  # positions that are in the cache, or on their way there
        self.reusable = self.length - 1  # positions that may come from the prefix cache: no logits are wanted there
        self.cached: int | None = None  # positions that did, when it first started
        self.prefill_end = self.length  # a chunk that ends after it follows a step in which the sequence drew
        self.finished = False
        self.tables: list[PageTable] = []
        self.published = 0  # pages offered to the prefix cache
        self.room = 0  # up to this length, decoding needs no change to the tables
        self.snapshots: list[int] = []  # positions ahead at which recurrent states are to be kept, the nearest last
        self._keys: list[bytes] = []

    @property
    def fully_scheduled(self) -> bool:
        """Whether no later step has work for it. The last token is sampled, but never fed back."""
        return self.length == self.final_length and self.computed >= max(self.length - 1, self.prompt_length)

    def sits_out(self) -> bool:
        """Whether the next step is to go on without it."""
        return False

    def page_keys(self, count: int) -> list[bytes]:
        """Keys for the first `count` pages at least, if their tokens are known.

        A key stands for all tokens up to its page's end: a digest of the earlier runs, and then its own run's tokens.
        """
        keys, size = self._keys, PAGE_TOKENS * self.tokens.itemsize
        count = min(count, len(self.tokens) // PAGE_TOKENS)
        while (known := len(keys)) < count:
            first = known - known % _RUN_PAGES
            earlier = blake2b(keys[first - 1], digest_size=16).digest() if first else b""
            run = earlier + self.tokens[first * PAGE_TOKENS : min(first + _RUN_PAGES, count) * PAGE_TOKENS].tobytes()
            keys += [run[:end] for end in range(len(earlier) + (known - first + 1) * size, len(run) + 1, size)]
        return keys

    def follow(self, leader: Self) -> None:
        """Goes on from the cache of another sample of its prompt, whose first token is being drawn."""
        self.tables = [table.fork() for table in leader.tables]
        self.length, self.computed, self.reusable = leader.length, leader.computed, leader.reusable
        self.cached, self.published, self._keys = leader.cached, leader.published, leader._keys.copy()
