"""Reading JSON Lines. Every line that is not blank gives one result."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mirgemm.server.limits import MAX_NESTING, is_too_deep

LONGEST_LINE = 1 << 24  # characters


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each with its number, from 1 and counting blank lines. One that is too long comes cut short."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        number = 0
        while text := file.readline(LONGEST_LINE + 1):
            number, rest = number + 1, text
            while rest and not rest.endswith("\n"):
                rest = file.readline(LONGEST_LINE)
            if not text.isspace() or len(text) > LONGEST_LINE:
                yield number, text.removesuffix("\n")


def json_object(text: str) -> dict[str, Any]:
    """With its fields' names in lower case."""
    if len(text) > LONGEST_LINE:
        raise ValueError(f"The line is longer than the limit of {LONGEST_LINE} characters.")
    too_deep = ValueError(f"The line's JSON is nested more deeply than the limit of {MAX_NESTING}.")
    try:
        value = json.loads(text.encode().decode("utf-8-sig"))  # files that were joined have a BOM each
    except UnicodeError:
        raise ValueError("The line is not UTF-8. Save the file in that encoding.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"Not valid JSON at column {error.colno} ({error.msg}); expected one object a line.") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise ValueError(f"Expected a JSON object, not a {type(value).__name__}.")
    if text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(value):
        raise too_deep
    record = {name.lower(): field for name, field in value.items()}
    if len(record) < len(value):
        raise ValueError("Two fields differ only in letter case.")
    return record
