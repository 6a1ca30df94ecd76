"""Who holds which page of the cache, and which released pages are worth finding again. All groups share one memory."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import count, islice, takewhile
from typing import TYPE_CHECKING

from mirgemm.model.cache import Layout, Pages

if TYPE_CHECKING:
    from mirgemm.engine.tables import PageTable

_SLABS_COMPARED = 64  # in the search for the one that is cheapest to vacate


class Arena:
    """The slabs of a `Layout`. A group takes them as it needs them, from other groups if they have room to spare.

    Pages are moved out of a slab that changes hands, so whether some pages fit depends on their numbers alone.
    """

    def __init__(self, layout: Layout, slabs: int, page_limit: int | None = None) -> None:
        self.layout, self.slabs, self._page_limit = layout, slabs, page_limit
        self.clock = count()
        self.clear()

    def clear(self) -> None:
        self.pools = [PagePool(self, group) for group in range(len(self.layout.groups))]
        self.copies: list[tuple[int, int, int]] = []  # (group, source, target): to be made in order, before the step
        self._unused = iter(range(self.slabs))

    @property
    def usage(self) -> float:
        return sum(pool.held / pool.per_slab for pool in self.pools) / self.slabs

    def fits(self, more: Sequence[int]) -> bool:
        """Whether sequences can hold so many more pages of each group."""
        pages = [pool.held + extra for pool, extra in zip(self.pools, more, strict=True)]
        limited = (wanted for pool, wanted in zip(self.pools, pages, strict=True) if not pool.is_state)
        if self._page_limit is not None and max(limited, default=0) > self._page_limit:
            return False
        return self.layout.slabs_for(pages) <= self.slabs

    def replenish(self, pool: "PagePool") -> None:
        """One move towards a blank page for `pool`. The page that has been idle longest is the first to be lost."""
        if (slab := next(self._unused, None)) is not None:
            return pool.add_slab(slab)
        for other in self.pools:
            if other.blank >= other.per_slab:
                return pool.add_slab(other.vacate_slab())
        min((each for each in self.pools if each.idle), key=lambda each: next(iter(each.idle.values()))).evict()


class PagePool:
    """The pages of one group: each is held by sequences, or idle (unheld, but findable by its key), or blank."""

    def __init__(self, arena: Arena, group: int) -> None:
        kind = arena.layout.groups[group].kind
        self.arena, self.group = arena, group
        self.is_state, self.window = not isinstance(kind, Pages), kind.window if isinstance(kind, Pages) else None
        self.per_slab, self._stride = arena.layout.per_slab[group], arena.layout.strides[group]
        self.holders = array("i", [0]) * (arena.slabs * self._stride)
        self.tables: set[PageTable] = set()  # of the holders
        self.held = self.blank = 0
        self.idle: OrderedDict[bytes, int] = OrderedDict()  # by key, with the time of release, oldest first
        self._blank: dict[int, list[int]] = {}  # by slab
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def take(self) -> int:
        """A blank page. `Arena.fits` must have allowed it."""
        while not self.blank:
            self.arena.replenish(self)
        page = self._pop_blank()
        self.holders[page] = 1
        self.held += 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        """Adds a holder to pages that are held or idle."""
        holders = self.holders
        for page in pages:
            if not holders[page]:
                del self.idle[self._keys[page]]
                self.held += 1
            holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        now = next(self.arena.clock)
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            self.held -= 1
            if page in self._keys:
                self.idle[self._keys[page]] = now
            else:
                self._push_blank(page)

    def publish(self, page: int, key: bytes) -> None:
        """Makes a page findable, and so read-only. Of two with the same content, the first stays."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def find_leading(self, keys: Iterable[bytes]) -> list[int]:
        """The pages with these keys, up to the first that is missing."""
        return list(map(self._pages.__getitem__, takewhile(self._pages.__contains__, keys)))

    def is_writable(self, page: int) -> bool:
        return self.holders[page] == 1 and page not in self._keys

    def evict(self, key: bytes | None = None) -> None:
        """Blanks the idle page with this key, or the oldest."""
        key = key or next(iter(self.idle))
        del self.idle[key], self._keys[self._pages[key]]
        self._push_blank(self._pages.pop(key))

    def add_slab(self, slab: int) -> None:
        self._blank[slab] = list(reversed(self._pages_of(slab)))
        self.blank += self.per_slab

    def vacate_slab(self) -> int:
        """Gives up a slab, and moves its pages to the blank ones of others."""
        candidates = islice(reversed(self._blank), _SLABS_COMPARED if self.per_slab > 1 else 1)
        slab = max(candidates, key=lambda each: len(self._blank[each]))
        blank = set(self._blank.pop(slab))
        self.blank -= len(blank)
        moves = {page: self._pop_blank() for page in self._pages_of(slab) if page not in blank}
        for source, target in moves.items():
            self.arena.copies.append((self.group, source, target))
            self.holders[source], self.holders[target] = 0, self.holders[source]
            if key := self._keys.pop(source, None):
                self._pages[key], self._keys[target] = target, key
        if any(self.holders[target] for target in moves.values()):
            for table in self.tables:
                for source in moves.keys() & table.pages:
                    table.pages[table.pages.index(source)] = moves[source]
        return slab

    def _pages_of(self, slab: int) -> range:
        return range(slab * self._stride, slab * self._stride + self.per_slab)

    def _push_blank(self, page: int) -> None:
        self._blank.setdefault(page // self._stride, []).append(page)
        self.blank += 1

    def _pop_blank(self) -> int:
        slab, pages = self._blank.popitem()
        if len(pages) > 1:
            self._blank[slab] = pages
        self.blank -= 1
        return pages.pop()
