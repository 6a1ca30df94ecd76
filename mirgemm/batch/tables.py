"""Parquet and CSV files, a batch of rows at a time: their prompts in, and all their columns out beside the results."""

import base64
import csv
import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mirgemm.extras import require

DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = *DELIMITERS, ".parquet", ".pq"
LONGEST_ROW = 1 << 22  # bytes of CSV; pyarrow reads blocks of this size, some of them ahead

_ROWS = 4096  # of a batch
_USUAL_COLUMNS = "prompt", "messages"
_TEXTS_AND_LISTS = "string", "large_string", "string_view", "list", "large_list", "fixed_size_list"
_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


class Table:
    """`column` has the prompts. No other column is read as part of a request."""

    def __init__(self, path: Path, column: str | None) -> None:
        self.path, self._wanted = path, [column] if column is not None else _USUAL_COLUMNS
        self._is_csv = path.suffix.lower() in DELIMITERS
        self.schema = self._open_csv() if self._is_csv else self._open_parquet()
        names = self.schema.names
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"{path} has two columns named {twice[0]!r}. Rename one.")
        found = [name for name in names if name == column] or self._matching(names)
        if len(found) != 1:
            header = " The header must be its first row." * self._is_csv
            raise ValueError(
                f"{path} has {'more than one' if found else 'no'} column {' or '.join(map(repr, self._wanted))}: its "
                f"columns are {reprlib.repr(found) if found else f'{names!r:.400}'}.{header} Name one with "
                "--prompt-column."
            )
        self.column = found[0]
        kind, types = self.schema.field(self.column).type, _arrow().types
        kind = kind.value_type if types.is_dictionary(kind) else kind
        if not any(getattr(types, f"is_{name}")(kind) for name in _TEXTS_AND_LISTS):
            raise ValueError(f"{path}: the column {self.column!r} holds {kind}; expected text, token ids or messages.")

    def prompts(self) -> Iterator[tuple[int, str]]:
        """Each as JSON, with the number of its row."""
        cells = (cell for batch in self.batches([self.column]) for cell in batch[self.column].to_pylist())
        has_messages = self.column.strip().casefold() == "messages"
        for number, cell in enumerate(cells, 1):
            if has_messages and isinstance(cell, str) and _ARRAY_OF_OBJECTS.match(cell):
                yield number, cell  # JSON already, or an error of its row
            elif self._is_csv:  # the line ends inside a cell are those of the program that saved it
                yield number, _json(cell.replace("\r\n", "\n").replace("\r", "\n"))
            else:
                yield number, _json(without_nulls(cell))

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[Any]:
        """They have at least these columns."""
        try:
            yield from self._csv_batches() if self._is_csv else self._parquet_batches(columns)
        except (_arrow().ArrowException, OSError) as error:
            raise ValueError(f"The input {self.path} cannot be read: {error}") from None

    def _matching(self, names: Sequence[str]) -> list[str]:
        wanted = {name.strip().casefold() for name in self._wanted}
        return [name for name in names if name.strip().casefold() in wanted]

    def _open_parquet(self) -> Any:
        try:
            return _arrow("parquet").read_schema(self.path)
        except (_arrow().ArrowException, OSError) as error:
            raise ValueError(f"The input {self.path} cannot be read as Parquet: {error}") from None

    def _parquet_batches(self, columns: Sequence[str] | None) -> Iterator[Any]:
        with _arrow("parquet").ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(_ROWS, columns=columns, use_threads=False)

    def _open_csv(self) -> Any:
        """Checks every row: pyarrow would take all that follows an unclosed quote for one cell."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        usual = DELIMITERS[self.path.suffix.lower()]
        # The header shows which it is. If none gives the column, the error lists the columns by the usual one.
        for self._delimiter in usual, ";", "\t", ",", "|", usual:
            self._header_line, names = next(self._csv_rows(strict=False), (0, []))
            if self._matching(names):
                break
        if not names:
            raise ValueError(f"The input {self.path} has no request; it is empty.")
        if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
            remedy = "Remove those spaces, which would become part of the cells and hide their quotes."
            raise ValueError(f"{self.path} has a space after each {self._delimiter!r}. {remedy}")
        for number, row in self._csv_rows(strict=True) if self._matching(names) else ():
            if len(row) != len(names):
                raise ValueError(
                    f"{self.path}, line {number}: the row has {len(row)} cells, and the header has {len(names)}. "
                    f"A cell with {self._delimiter!r} or a line break in it must be in quotes."
                )
        # Every cell is text, so that "007" and dates come out as they went in. pandas names a nameless column so too.
        return _arrow().schema((name or f"Unnamed: {place}", _arrow().string()) for place, name in enumerate(names))

    def _csv_rows(self, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Those that are not blank, each with the line on which it begins."""
        with open(self.path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            rows, number = csv.reader(file, delimiter=self._delimiter, strict=strict), 1
            try:
                for row in rows:
                    if len(cells := "".join(row).strip().encode()) > LONGEST_ROW // 2:
                        raise csv.Error(f"the row is longer than the limit of {LONGEST_ROW // 2} bytes")
                    if cells:
                        yield number, row
                    number = rows.line_num + 1
            except UnicodeError:
                raise ValueError(f"{self.path}, line {number}: not UTF-8. Save the file in that encoding.") from None
            except csv.Error as error:
                remedy = 'A cell that begins with " must end with one, and any inside it must be doubled.'
                raise ValueError(f"{self.path}, line {number}: {error}. {remedy}") from None

    def _csv_batches(self) -> Iterator[Any]:
        module, compute = _arrow("csv"), _arrow("compute")
        reading = module.ReadOptions(
            use_threads=False, block_size=LONGEST_ROW, skip_rows=self._header_line - 1, column_names=self.schema.names
        )
        # After `_open_csv`, only a blank row can have another number of cells.
        parsing = module.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=lambda _: "skip"
        )
        with module.open_csv(self.path, reading, parsing, module.ConvertOptions(column_types=self.schema)) as blocks:
            for index, block in enumerate(blocks):
                rows = block.slice(0 if index else 1)  # the header
                cells = compute.utf8_trim_whitespace(compute.binary_join_element_wise(*rows.columns, ""))
                rows = rows.filter(compute.not_equal(cells, ""))
                yield from (rows.slice(start, _ROWS) for start in range(0, len(rows), _ROWS))


def result_schema(names: Sequence[str]) -> Any:
    """Stated, so that a batch of errors has the same types as the others."""
    arrow = _arrow()
    best = arrow.map_(arrow.int32(), arrow.float32())
    items = {"token_ids": arrow.int32(), "logprobs": arrow.float32(), "top_logprobs": best}
    kinds = {prefix + name: arrow.list_(item) for name, item in items.items() for prefix in ("", "prompt_")}
    return arrow.schema((name, kinds.get(name, arrow.string())) for name in names)


def results_batch(texts: Iterable[str], schema: Any) -> Any:
    results = list(map(json.loads, texts))
    for result in results:  # JSON made text of the token ids
        for name in result.keys() & {"top_logprobs", "prompt_top_logprobs"}:
            result[name] = result[name] and [best and {int(key): best[key] for key in best} for best in result[name]]
    return _arrow().RecordBatch.from_pylist(results, schema)


def write_table(path: Path, suffix: str, table: Table, results: Iterator[str], columns: Mapping[str, str]) -> None:
    """The table's columns, and then one for each field of the results that `columns` gives a name."""
    arrow, added = _arrow(), result_schema(list(columns))
    schema = arrow.schema(
        [*table.schema, *(each.with_name(columns[each.name]) for each in added)], table.schema.metadata
    )

    def joined(rows: Any) -> Any:
        answers = results_batch(islice(results, len(rows)), added)
        return arrow.RecordBatch.from_arrays([*rows.columns, *answers.columns], schema=schema)

    batches = map(joined, table.batches())
    if suffix in DELIMITERS:
        texts = arrow.schema((name, arrow.string()) for name in schema.names)
        options = _arrow("csv").WriteOptions(delimiter=DELIMITERS[suffix])
        with _arrow("csv").CSVWriter(path, texts, write_options=options) as writer:
            for batch in batches:
                writer.write(arrow.record_batch([list(map(_text, _cells(each))) for each in batch.columns], texts))
    elif suffix in SUFFIXES:
        with _arrow("parquet").ParquetWriter(path, schema) as writer:
            for batch in batches:
                writer.write(batch)
    else:
        with open(path, "w", encoding="utf-8") as file:
            for row in (row for batch in batches for row in zip(*map(_cells, batch.columns), strict=True)):
                print(_json(dict(zip(schema.names, row, strict=True))), file=file)


def without_nulls(value: Any) -> Any:
    """Arrow gives every dict of a column the keys of all of them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _cells(column: Any) -> list[Any]:
    """Python's times have no nanoseconds, so Arrow spells them."""
    types = _arrow().types
    is_time = types.is_temporal(column.type) and not types.is_interval(column.type)
    try:
        return list(map(_plain, (column.cast("string") if is_time else column).to_pylist()))
    except OverflowError:
        raise ValueError(f"A column of {column.type} has a time that Python cannot hold. Write Parquet.") from None


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _json(value: Any) -> str:
    return json.dumps(value, default=str)


def _arrow(module: str = "") -> Any:
    return require(f"pyarrow.{module}".rstrip("."), extra="tables")
