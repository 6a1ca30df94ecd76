"""An output that a later run can go on with. A kill at any moment loses no result that has been added.

JSON Lines grow in the input's order. A result waits in `OUT.progress` while an earlier one is missing, or if it is to
replace a failed line. A table cannot grow, so all of its results wait there, and it is written once it has them all.
"""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from mirgemm.batch.progress import Progress
from mirgemm.batch.source import Source, file_digest, fingerprint
from mirgemm.batch.state import CannotResume, State
from mirgemm.batch.tables import Table, is_table, write_table
from mirgemm.batch.task import Line, Result

_PROGRESS = ".progress", ".progress-wal", ".progress-journal"  # the last two are SQLite's own
_BESIDE = ".state", ".state.partial", ".partial", *_PROGRESS


@contextmanager
def open_output(path: Path, source: Source, job: State, retry: bool, columns: Mapping[str, str]) -> Iterator["Output"]:
    """With `retry`, failed lines count as missing. `columns` names those that a table gains, by their fields."""
    _check_paths(path, source)
    if source.table and (taken := [name for name in columns.values() if name in source.table.schema.names]):
        raise ValueError(f"{source.path} already has a column {taken[0]!r}. Choose another --output-prefix.")
    try:
        with ExitStack() as resources:
            yield Output(path, source, job, retry, columns, resources)
    except CannotResume as error:
        remedy = "Choose another --output, or remove it to start again."
        raise ValueError(f"Cannot resume {path}: {error}. {remedy}") from None
    except sqlite3.DatabaseError as error:
        raise OSError(f"{_beside(path, '.progress')} cannot be used: {error}") from None


class Output:
    """`done` counts the results that this run leaves as they are or has added, and `errors` the failed ones of them."""

    def __init__(
        self, path: Path, source: Source, job: State, retry: bool, columns: Mapping[str, str], resources: ExitStack
    ) -> None:
        self._path, self._source, self._retry, self._columns = path, source, retry, columns
        is_new = not path.exists()
        self._file = resources.enter_context(open(path, "a+b"))  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another process is writing {path}.") from None
        is_empty, state = not self._file.tell(), _beside(path, ".state")
        if is_new:
            for suffix in _PROGRESS:
                _beside(path, suffix).unlink(missing_ok=True)
        elif not is_empty:  # before anything is left beside a file that is not ours
            State.load(state).check_same_job(job, retry)
        self._progress = resources.enter_context(closing(Progress(_beside(path, ".progress"))))
        has_results = self._progress.first_place() is not None
        if source.table and not is_empty and not has_results:
            raise CannotResume(f"{path.name}.progress, which had its results, is gone")
        earlier = State.load(state) if has_results or not is_empty else job
        earlier.check_same_job(job, retry)
        if source.table:
            self._checked_table()

        self.began, self._written = earlier.began, 0 if source.table else self._count_lines()
        self._record_input(is_mended=earlier.input != job.input)
        if self._written > source.count:
            raise CannotResume(f"it has {self._written} lines, and the input has {source.count}")
        replace(job, began=self.began).save(state)
        if retry:
            self._progress.drop_failed()
        self._append_waiting()
        self.done = self.errors = 0
        for result in filter(None, self._results()):
            if not (retry and result.failed):
                self.done, self.errors = self.done + 1, self.errors + result.failed
        if self.done < source.count:
            self._progress.set_note("table's input", None)

    def missing(self) -> Iterator[Line]:
        """The lines that need a result. Each is still what it was when the job began."""
        written = self._written
        results = islice(self._results(), written if self._retry else 0)
        for line in self._checked_lines():
            if line.place < written:
                if (result := next(results, None)) and result.failed:
                    yield line
            elif line.place >= self._written and self._progress.result(line.place) is None:
                yield line

    def add(self, result: Result) -> None:
        if result.place == self._written and not self._source.table:
            self._append(result)
            self._append_waiting()
        else:
            self._progress.add(result)
        self.done, self.errors = self.done + 1, self.errors + result.failed

    def finish(self) -> None:
        """Writes a table, or the lines again if some are to be replaced."""
        table, texts = self._source.table, (result.text for result in self._results() if result)
        self._source.check_at_end()
        if table:
            self._write_table(table, texts)
        elif self._progress.first_place() is not None:
            with self._replacing() as partial, open(partial, "wb") as file:
                file.writelines(text.encode() + b"\n" for text in texts)
            self._progress.drop(0, self._written)

    def _write_table(self, table: Table, texts: Iterator[str]) -> None:
        """Unless it is there already, made of these results and this input."""
        progress, found, input = self._progress, self._checked_table(), self._source.file_digest
        if (found, input) == (progress.note("table"), progress.note("table's input")):
            return
        with self._replacing() as partial:
            write_table(partial, self._path.suffix.lower(), table, texts, self._columns)
            with progress.transaction():  # before the replacement, which a kill may prevent
                progress.set_note("previous table", found)
                progress.set_note("table", file_digest(partial))
                progress.set_note("table's input", input)

    def _checked_table(self) -> str | None:
        """The output's digest, or None if it is empty. What its user has changed is never overwritten."""
        if not self._path.stat().st_size:
            return None
        if (digest := file_digest(self._path)) not in map(self._progress.note, ("table", "previous table")):
            raise CannotResume(
                "it was changed after it was written (an empty file in its place gets the results again)"
            )
        return digest

    def _results(self) -> Iterator[Result | None]:
        """The newest for each place."""
        with open(self._path, "rb") as file:
            for place in range(self._source.count):
                line = file.readline() if place < self._written else None
                yield self._progress.result(place) or (None if line is None else _stored_result(place, line))

    def _count_lines(self) -> int:
        self._file.seek(0)
        count = 0
        for line in self._file:
            if not line.endswith(b"\n"):  # a kill cut it short
                self._file.truncate(self._file.tell() - len(line))
                break
            count += 1
        return count

    def _record_input(self, is_mended: bool) -> None:
        source, progress = self._source, self._progress
        if progress.note("input") == source.digest:
            return
        if is_mended:
            if progress.note("input") is None:
                raise CannotResume("its lines have no fingerprints yet; run once with the input as it was, then mend")
            if (count := progress.line_count()) != source.count:
                raise CannotResume(f"the input had {count} requests and has {source.count}; mend each in its place")
            for line, result in zip(source.lines(), self._results(), strict=False):
                if result and not result.failed and fingerprint(line) != progress.fingerprint(line.place):
                    raise CannotResume(f"{source.name_of(line)} of the input has changed, and it had not failed")
        with progress.transaction():
            progress.set_fingerprints(source.fingerprints())
            progress.set_note("input", source.digest)
            if is_mended:
                progress.set_note("table's input", None)

    def _checked_lines(self) -> Iterator[Line]:
        source, count = self._source, 0
        for line in islice(source.lines(), source.count):
            if fingerprint(line) != self._progress.fingerprint(line.place):
                raise source.changed(f"{source.name_of(line)} is another")
            count += 1
            yield line
        if count < source.count:
            raise source.changed(f"it ends after {count} of its {source.count} requests")

    def _append(self, result: Result) -> None:
        self._file.write(result.text.encode() + b"\n")
        self._file.flush()
        self._written += 1

    def _append_waiting(self) -> None:
        start = self._written
        while not self._source.table and (result := self._progress.result(self._written)):
            self._append(result)
        if start < self._written:
            self._progress.drop(start, self._written)

    @contextmanager
    def _replacing(self) -> Iterator[Path]:
        target = self._path.resolve()
        partial = _beside(target, ".partial")
        try:
            yield partial
            shutil.copymode(target, partial)
            with open(partial, "rb") as file:
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _stored_result(place: int, line: bytes) -> Result:
    try:
        return Result(place, line.decode().rstrip("\r\n"), json.loads(line).get("error") is not None, 0)
    except (ValueError, AttributeError, RecursionError):
        raise CannotResume(f"its line {place + 1} is not a result") from None


def _check_paths(path: Path, source: Source) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"The output {path} is not a file.")
    for ours in path, *(_beside(path, suffix) for suffix in _BESIDE):
        if ours.exists() and ours.samefile(source.path):
            raise ValueError(f"The input is {ours}, which this job would overwrite. Choose another --output.")
    if is_table(path) and not source.table and not path.exists():
        raise ValueError(f"The results of JSON Lines are JSON Lines, so the output cannot end in {path.suffix}.")


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)
