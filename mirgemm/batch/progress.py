"""`OUT.progress`, an SQLite file: a fingerprint of each input line, and the results that the output does not have."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mirgemm.batch.task import Result

# With an exclusive lock the write-ahead log needs no shared memory, which network file systems lack.
_SETUP = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS lines (place INTEGER PRIMARY KEY, fingerprint BLOB);
CREATE TABLE IF NOT EXISTS results (place INTEGER PRIMARY KEY, failed INTEGER, json TEXT);
"""


class Progress:
    """Each change is committed at once, and survives a kill."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            self._db.executescript(_SETUP)
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN")
        with self._db:
            yield

    def note(self, name: str) -> Any:
        return self._value("SELECT value FROM notes WHERE name = ?", name)

    def set_note(self, name: str, value: object) -> None:
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", (name, value))

    def line_count(self) -> int:
        return int(self._value("SELECT count(*) FROM lines"))

    def fingerprint(self, place: int) -> Any:
        return self._value("SELECT fingerprint FROM lines WHERE place = ?", place)

    def set_fingerprints(self, fingerprints: Iterable[bytes]) -> None:
        self._db.execute("DELETE FROM lines")
        self._db.executemany("INSERT INTO lines VALUES (?, ?)", enumerate(fingerprints))

    def first_place(self) -> Any:
        """Of the results; None if there are none."""
        return self._value("SELECT min(place) FROM results")

    def result(self, place: int) -> Result | None:
        row = self._db.execute("SELECT json, failed FROM results WHERE place = ?", (place,)).fetchone()
        return None if row is None else Result(place, row[0], bool(row[1]), 0)

    def add(self, result: Result) -> None:
        self._db.execute("REPLACE INTO results VALUES (?, ?, ?)", (result.place, result.failed, result.text))

    def drop(self, start: int, end: int) -> None:
        self._db.execute("DELETE FROM results WHERE place >= ? AND place < ?", (start, end))

    def drop_failed(self) -> None:
        self._db.execute("DELETE FROM results WHERE failed")

    def _value(self, query: str, *arguments: object) -> Any:
        row = self._db.execute(query, arguments).fetchone()
        return None if row is None else row[0]
