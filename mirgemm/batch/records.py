"""A record is a request as plain data: `prompt` or `messages`, and any sampling fields. A bad one harms no other."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from mirgemm.completion import Completion
from mirgemm.engine.request import Request
from mirgemm.frontend import Frontend, completion_of
from mirgemm.llm import LLM
from mirgemm.sampling_params import SamplingParams

Record = Mapping[str, Any]
Tag = TypeVar("Tag")

SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams)) - {"logits_processors"}
FIELDS = SAMPLING_FIELDS | {"prompt", "messages", "tools", "chat_template_kwargs"}

_BATCHES_AHEAD = 32  # of results that may wait in memory behind one long answer


@dataclass(frozen=True)
class Defaults:
    """For what a record does not say."""

    sampling: Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any]


def answer_records(
    llm: LLM, records: Iterable[tuple[Tag, Record | ValueError]], defaults: Defaults
) -> Iterator[tuple[Tag, Completion | Exception]]:
    """In order, taking records only as fast as the engine has use for them."""
    engine, unread = llm._engine, iter(records)
    window: deque[tuple[Tag, Request | ValueError]] = deque()
    try:
        while True:
            while not window or (engine.is_hungry and len(window) < _BATCHES_AHEAD * engine.capacity.sequences):
                if (item := next(unread, None)) is None:
                    break
                window.append((item[0], request := _request(llm._frontend, item[1], defaults)))
                if isinstance(request, Request):
                    engine.submit([request])
            if not window:
                return
            tag, oldest = window[0]
            if isinstance(oldest, ValueError) or oldest.finished:
                window.popleft()
                yield tag, oldest if isinstance(oldest, ValueError) else oldest.error or completion_of(oldest)
            else:
                engine.step()
    finally:
        engine.cancel([request for _, request in window if isinstance(request, Request)])


def _request(frontend: Frontend, record: Record | ValueError, defaults: Defaults) -> Request | ValueError:
    if isinstance(record, ValueError):
        return record
    # A table has a null for every field that a row lacks, and may have made floats of its integers.
    given = {name: _whole(value) for name, value in record.items() if value is not None}
    sampling = dict(defaults.sampling)
    if given.keys() & {"json_schema", "regex"}:
        sampling |= {"json_schema": None, "regex": None}
    try:
        params = frontend.params(sampling | {name: given[name] for name in given.keys() & SAMPLING_FIELDS})
        if ("prompt" in given) == ("messages" in given):
            raise ValueError("Expected either prompt or messages.")
        if "prompt" in given:
            return frontend.request(given["prompt"], params)
        variables = given.get("chat_template_kwargs", {})
        if isinstance(variables, Mapping):
            variables = {**defaults.chat_template_kwargs, **variables}
        return frontend.chat_request(given["messages"], params, given.get("tools"), variables)
    except ValueError as error:
        return error.with_traceback(None)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
