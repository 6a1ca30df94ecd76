"""One line or row of an input, on its way to its result."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from mirgemm import LLM, Answer, Completion, Session
from mirgemm.sampling_params import GRAMMARS
from mirgemm.server.logprobs import LEAST_LOGPROB

Json = dict[str, Any]


class Line(NamedTuple):
    place: int  # among the results, from 0
    number: int  # as its user counts it, from 1
    text: str  # JSON; of a table's row, its prompt alone


class Result(NamedTuple):
    place: int
    text: str  # JSON
    failed: bool
    tokens: int


@dataclass(frozen=True)
class Defaults:
    """What the job says, for lines that do not."""

    sampling: Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any]
    began: datetime  # the job's first run: the date that templates see
    model_name: str = ""
    chat: bool = True  # whether a table's texts go through the chat template

    def sampling_beside(self, given: Collection[str]) -> Json:
        """A line's own grammar takes the place of the job's, of whichever kind."""
        has_grammar = any(name in given for name in (*GRAMMARS, "response_format"))
        return {name: value for name, value in self.sampling.items() if not (has_grammar and name in GRAMMARS)}

    def variables_under(self, given: object) -> object:
        return {"now": self.began, **self.chat_template_kwargs, **given} if isinstance(given, Mapping) else given


class Task(ABC):
    """Each format has a subclass. A `ValueError` from `read` or `start` becomes the line's result."""

    def __init__(self, line: Line, defaults: Defaults) -> None:
        self.line, self.defaults = line, defaults
        self.labels: Json = {}  # the fields that pass through

    @abstractmethod
    def read(self) -> None:
        """Checks what can be checked without a model."""

    @abstractmethod
    def start(self, llm: LLM, session: Session) -> list[Answer]: ...

    @abstractmethod
    def fields_of(self, completions: Sequence[Completion]) -> Json: ...

    @abstractmethod
    def fields_of_error(self, error: ValueError) -> Json:
        """They have an `error`, which no other result has, unless as a null."""

    def result(self, outcome: Sequence[Completion] | ValueError) -> Result:
        if isinstance(outcome, ValueError):
            return Result(self.line.place, _encoded(self.fields_of_error(outcome)), True, 0)
        tokens = sum(len(sample.token_ids) for completion in outcome for sample in completion.outputs)
        return Result(self.line.place, _encoded(self.fields_of(outcome)), False, tokens)

    def _take_labels(self, record: Json, *names: str) -> None:
        for name in filter(record.__contains__, names):
            try:
                json.dumps(record[name], allow_nan=False)
            except ValueError:
                raise ValueError(f"{name} holds NaN or an infinite number, which JSON does not have.") from None
            self.labels[name] = record.pop(name)


def check_fields(record: Json, known: Collection[str], labels: Sequence[str]) -> None:
    if unknown := sorted(record.keys() - set(known)):
        raise ValueError(f"Unknown field {unknown[0]!r:.80}; expected one of {', '.join([*labels, *sorted(known)])}.")


def whole_numbers(record: Mapping[str, Any]) -> Json:
    """A file that was once a table has a null for each field that a line lacks, and may have floats for integers."""
    given = {name: value for name, value in record.items() if value is not None}
    return given | {name: int(value) for name, value in given.items() if type(value) is float and value.is_integer()}


def _encoded(fields: Json) -> str:
    try:
        return json.dumps(fields, allow_nan=False)
    except ValueError:  # the logprob of a token that cannot be drawn
        return json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: LEAST_LOGPROB))
