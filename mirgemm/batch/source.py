"""A job's input: which format it has, and a digest of what it asks."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from mirgemm.batch.json_lines import json_object, read_lines
from mirgemm.batch.openai_batch import OpenAITask
from mirgemm.batch.records import RecordTask, RowTask
from mirgemm.batch.tables import Table, is_table
from mirgemm.batch.task import Defaults, Line, Task

_SIGNATURES = {
    (b"PAR1",): "Parquet, whose name must end in .parquet",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ"): "compressed: unpack it",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or an archive: save it as CSV, or unpack it",
    (b"ARROW1", b"\xff\xff\xff\xff"): "in Arrow's format: save it as Parquet",
    (b"\xff\xfe", b"\xfe\xff"): "UTF-16: save it as UTF-8",
    (b"[",): "one JSON array: write one object a line",
}


class Source:
    """The first line that is a request decides the format. An input with none is refused as a whole."""

    def __init__(self, path: Path, prompt_column: str | None = None) -> None:
        if not path.is_file():
            raise ValueError(f"The input {path} is not a file." if path.exists() else f"There is no file {path}.")
        if prompt_column is not None and not is_table(path):
            raise ValueError(f"--prompt-column is for an input that ends in .csv, .tsv or .parquet, not {path.name}.")
        self.file_digest = file_digest(path) if is_table(path) else None  # its other columns are part of the output
        self.path, self.table = path, Table(path, prompt_column) if is_table(path) else None
        self.task = self._format()
        digest = hashlib.sha256()
        self.count = sum(1 for _ in self._digested(digest.update))
        self.digest = digest.hexdigest()

    def lines(self) -> Iterator[Line]:
        numbered = self.table.prompts() if self.table else read_lines(self.path)
        return (Line(place, *each) for place, each in enumerate(numbered))

    def fingerprints(self) -> Iterator[bytes]:
        digest = hashlib.sha256()
        yield from map(fingerprint, self._digested(digest.update))
        if digest.hexdigest() != self.digest:
            raise self.changed("it was still being written")

    def check_at_end(self) -> None:
        """For changes that the requests' fingerprints do not show."""
        if self.table and file_digest(self.path) != self.file_digest:
            raise self.changed("the table was saved again")
        if not self.table and (count := sum(1 for _ in self.lines())) > self.count:
            raise self.changed(f"it had {self.count} requests, and has {count}")

    def changed(self, how: str) -> ValueError:
        return ValueError(f"The input {self.path} changed during the run: {how}. The results so far are kept.")

    def name_of(self, line: Line) -> str:
        return f"{'row' if self.table else 'line'} {line.number}"

    def _digested(self, update: Callable[[bytes], None]) -> Iterator[Line]:
        for line in self.lines():
            update(json.dumps((line.number, line.text)).encode())
            yield line

    def _format(self) -> type[Task]:
        fault, defaults = "it is empty", Defaults({}, {}, datetime.now())
        for line in self.lines():
            task = RowTask if self.table else OpenAITask if _is_openais(line) else RecordTask
            try:
                task(line, defaults).read()
                return task
            except ValueError as error:
                fault = fault if line.place else f"in {self.name_of(line)}: {str(error).removesuffix('.')}"
        if not self.table and (guess := self._guess()):
            fault = f"it seems to be {guess}"
        raise ValueError(f"The input {self.path} has no request; {fault}.")

    def _guess(self) -> str | None:
        with open(self.path, "rb") as file:
            head = file.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip()
        first_line = head.partition(b"\n")[0].strip()
        if guess := next((guess for signatures, guess in _SIGNATURES.items() if head.startswith(signatures)), None):
            return guess
        if first_line == b"{":
            return "JSON that is spread over several lines: write one object a line"
        if head and not head.startswith(b"{"):
            kind = "CSV" if set(first_line) & set(b",;\t") else "plain text"
            return f"{kind}, not JSON Lines. A table has a header, and its name ends in .csv or .tsv"
        return None


def file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(line: Line) -> bytes:
    """The same for a line that another program has written again, with other spaces or escapes."""
    text = line.text
    with suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(text.removeprefix("\ufeff")))
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()


def _is_openais(line: Line) -> bool:
    try:
        return bool(json_object(line.text).keys() & {"custom_id", "body"})
    except ValueError:
        return False
