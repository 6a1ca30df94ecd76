"""Who holds which page of the KV cache, and which released pages are worth finding again."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

from mirgemm.model.batch import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def most_pages(tokens: int, window: int | None, chunk: int) -> int:
    """The most pages of one group that a sequence of `tokens` holds at once, fed in chunks of up to `chunk`."""
    # A window and a chunk may each end inside a page.
    return pages_for(tokens) if window is None else min(pages_for(tokens), pages_for(window + chunk) + 1)


class PagePool:
    """The pages of one group of layers.

    A page is held by one or more sequences, or idle (unheld, but still findable by its key), or blank. Blank pages
    are taken first, then the page that has been idle longest.
    """

    def __init__(self, count: int, window: int | None = None) -> None:
        self.count, self.window = count, window
        self.holders = array("i", [0]) * count
        self._blank = array("i", range(count - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def first_needed(self, position: int) -> int:
        """The index of the earliest page that the token at `position` attends to."""
        return 0 if self.window is None else max(0, position - self.window + 1) // PAGE_TOKENS

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self.holders[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Makes a full page findable. Of two with the same content, the first stays."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def share(self, key: bytes) -> int:
        page = self._pages[key]
        self._idle.pop(page, None)
        self.holders[page] += 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)


class PageTable:
    """A sequence's pages in one pool. `pages[0]` has the index `first`: a window has passed those before it."""

    __slots__ = ("first", "pages", "pool")

    def __init__(self, pool: PagePool, shared_keys: Iterable[bytes] = (), first: int = 0) -> None:
        self.pool, self.first = pool, first
        self.pages = array("i", map(pool.share, shared_keys))

    def lacks(self, tokens: int) -> int:
        return pages_for(tokens) - self.first - len(self.pages)

    def grow(self, tokens: int) -> None:
        self.pages.extend(self.pool.take() for _ in range(self.lacks(tokens)))

    def slide(self, position: int) -> None:
        """Gives back the pages that no token from `position` on attends to."""
        if passed := self.pool.first_needed(position) - self.first:
            self.pool.release(self.pages[:passed])
            del self.pages[:passed]
            self.first += passed

    def release(self) -> None:
        self.pool.release(reversed(self.pages))  # the end of a prefix is evicted before its start
        del self.pages[:]
