"""Counts the deaths of replicas, so that a row that kills them can be found. It knows nothing of Ray."""

from collections import Counter

_MOST_IN_A_ROW = 32  # deaths of one replica. It takes a dozen to find a row among a thousand.


class Deaths:
    """How often each group of rows has killed a replica. It is kept in a process that outlives them."""

    def __init__(self) -> None:
        self._running: dict[str, bytes] = {}
        self._by_group: Counter[bytes] = Counter()
        self._in_a_row: Counter[str] = Counter()

    def begin(self, replica: str, group: bytes, lives: int) -> bool:
        """Whether the group may run. A replica that never ended its last group died of it, and has been restarted."""
        if last := self._running.pop(replica, None):
            self._by_group[last] += 1
            self._in_a_row[replica] += 1
        if self._in_a_row[replica] >= _MOST_IN_A_ROW:
            raise ChildProcessError(f"A replica died {_MOST_IN_A_ROW} times in a row, with no success between.")
        if self._by_group[group] >= lives:
            return False
        self._running[replica] = group
        return True

    def end(self, replica: str) -> None:
        del self._running[replica], self._in_a_row[replica]
