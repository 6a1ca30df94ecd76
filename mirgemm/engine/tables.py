"""The pages that one sequence holds in one group."""

from array import array
from collections.abc import Iterable

from mirgemm.engine.pages import PagePool
from mirgemm.model.cache import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def most_pages(tokens: int, window: int | None, chunk: int) -> int:
    """The most pages of keys and values that a sequence of `tokens` holds at once, fed in chunks of up to `chunk`."""
    # A window and a chunk may each end inside a page.
    return pages_for(tokens) if window is None else min(pages_for(tokens), pages_for(window + chunk) + 1)


def first_needed(position: int, window: int | None) -> int:
    """The index of the earliest page that the token at `position` attends to."""
    return 0 if window is None else max(0, position - window + 1) // PAGE_TOKENS


class PageTable:
    """Keys and values. `pages[0]` has the index `first`: a window has passed those before it."""

    __slots__ = ("first", "pages", "pool")

    def __init__(self, pool: PagePool, shared: Iterable[int] = (), first: int = 0) -> None:
        self.pool, self.first = pool, first
        self.pages = array("i", shared)
        pool.hold(self.pages)
        pool.tables.add(self)

    def lacks(self, start: int, end: int) -> int:
        """The pages that it must take before the positions from `start` to `end` are computed."""
        # It may have more than it needs, for drafts that were not kept.
        return max(pages_for(end) - self.first - len(self.pages), 0) + self._must_copy(start)

    def grow(self, start: int, end: int) -> None:
        pool, pages = self.pool, self.pages
        if self._must_copy(start):
            own = pool.take()
            pool.arena.copies.append((pool.group, pages[-1], own))
            pool.release([pages.pop()])
            pages.append(own)
        for _ in range(pages_for(end) - self.first - len(pages)):
            pages.append(pool.take())

    def slide(self, position: int) -> None:
        """Gives back the pages that no token from `position` on needs."""
        if passed := first_needed(position, self.pool.window) - self.first:
            self.pool.release(self.pages[:passed])
            del self.pages[:passed]
            self.first += passed

    def fork(self) -> "PageTable":
        return PageTable(self.pool, self.pages, self.first)

    def release(self) -> None:
        self.pool.release(reversed(self.pages))  # the end of a prefix is evicted before its start
        self.pool.tables.remove(self)
        del self.pages[:]

    def _must_copy(self, start: int) -> bool:
        """Whether it would write to a page that it shares with other samples of its prompt."""
        return start % PAGE_TOKENS > 0 and self.pool.holders[self.pages[-1]] > 1


class StateTable(PageTable):
    """A recurrent state. A step reads `pages[0]` and writes `pages[-1]`, which differ if the old state must be kept."""

    __slots__ = ()

    def lacks(self, start: int, end: int) -> int:
        return int(not self.pages or not self.pool.is_writable(self.pages[-1]))

    def grow(self, start: int, end: int) -> None:
        if self.lacks(start, end):
            self.pages.append(self.pool.take())

    def slide(self, position: int) -> None:
        self.pool.release(self.pages[:-1])
        del self.pages[:-1]

    def fork(self) -> "StateTable":
        return StateTable(self.pool, self.pages[-1:])
