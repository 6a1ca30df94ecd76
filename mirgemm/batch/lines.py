"""JSON Lines in and out. Every line that is not blank gives one result."""

import hashlib
import json
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mirgemm.batch.records import FIELDS, Defaults, Record, answer_records, result_fields
from mirgemm.completion import Completion
from mirgemm.llm import LLM

LONGEST_LINE = 1 << 24  # characters


class Line(NamedTuple):
    number: int = 0  # from 1, blank lines included
    text: str = ""
    end: int = 0  # where to seek for the next


@dataclass(frozen=True)
class InputFile:
    path: Path
    count: int
    digest: str

    @classmethod
    def scan(cls, path: Path) -> "InputFile":
        if not path.is_file():
            raise ValueError(f"The input {path} is not a file." if path.exists() else f"There is no file {path}.")
        digest, count = hashlib.sha256(), 0
        for line in read_lines(path):
            digest.update(json.dumps(line[:2]).encode())
            count += 1
        return cls(path.absolute(), count, digest.hexdigest())

    def read(self, skip: int) -> Iterator[Line]:
        return islice(read_lines(self.path), skip, self.count)


def read_lines(path: Path, number: int = 0, position: int = 0) -> Iterator[Line]:
    """Those after the line with this `number`, which ends at `position`. One that is too long comes cut short."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        file.seek(position)
        while text := file.readline(LONGEST_LINE + 1):
            number, rest = number + 1, text
            while rest and not rest.endswith("\n"):
                rest = file.readline(LONGEST_LINE)
            if not text.isspace() or len(text) > LONGEST_LINE:
                yield Line(number, text.removesuffix("\n"), file.tell())


def answer_lines(llm: LLM, lines: Iterable[Line], defaults: Defaults) -> Generator[dict[str, Any], None, None]:
    for (label, number), result in answer_records(llm, map(_parse, lines), defaults):
        if isinstance(result, Completion):
            yield label | result_fields(result)
        else:
            yield label | {"line": number, "error": str(result)}


def _parse(line: Line) -> tuple[tuple[dict[str, Any], int], Record | ValueError]:
    label: dict[str, Any] = {}
    try:
        record = _json_object(line.text)
        if "id" in record:
            label["id"] = record.pop("id")
        if unknown := sorted(record.keys() - FIELDS):
            raise ValueError(f"Unknown field {unknown[0]!r:.80}; expected id or one of {', '.join(sorted(FIELDS))}.")
    except ValueError as error:
        return (label, line.number), error.with_traceback(None)
    return (label, line.number), record


def _json_object(text: str) -> dict[str, Any]:
    if len(text) > LONGEST_LINE:
        raise ValueError(f"The line is longer than the limit of {LONGEST_LINE} characters.")
    try:
        value = json.loads(text.encode().decode("utf-8-sig"))  # files that were joined have a BOM each
    except UnicodeError:
        raise ValueError("The line is not UTF-8. Save the file in that encoding.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"Not valid JSON at column {error.colno} ({error.msg}); expected one object a line.") from None
    except RecursionError:
        raise ValueError("The line's JSON is nested too deeply.") from None
    if not isinstance(value, dict):
        raise ValueError(f"Expected a JSON object with prompt or messages, not a {type(value).__name__}.")
    record = {name.lower(): field for name, field in value.items()}
    if len(record) < len(value):
        raise ValueError("Two fields differ only in letter case.")
    return record
