"""mirgemm's own format. A record is a request as plain data: `prompt` or `messages`, and any sampling fields."""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from mirgemm import LLM, Answer, Completion, SamplingParams, Session
from mirgemm.batch.json_lines import json_object
from mirgemm.batch.task import Defaults, Json, Task, check_fields, whole_numbers
from mirgemm.server.fields import Fields
from mirgemm.server.limits import MAX_NESTING, is_too_deep
from mirgemm.server.requests import response_schema

SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams)) - {"logits_processors"}
FIELDS = SAMPLING_FIELDS | {"prompt", "messages", "tools", "tool_choice", "response_format", "chat_template_kwargs"}

_LABELS = "id", "metadata"
_SAMPLE_FIELDS = "text", "reasoning", "finish_reason", "stop_reason", "token_ids", "logprobs", "top_logprobs"
_PROMPT_FIELDS = "prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs"


class RecordTask(Task):
    def read(self) -> None:
        record = json_object(self.line.text)
        self._take_labels(record, *_LABELS)
        check_fields(record, FIELDS, _LABELS)
        self._record = checked_record(record)

    def start(self, llm: LLM, session: Session) -> list[Answer]:
        return [start_record(llm, session, self._record, self.defaults)]

    def fields_of(self, completions: Sequence[Completion]) -> Json:
        return self.labels | result_fields(completions[0])

    def fields_of_error(self, error: ValueError) -> Json:
        return self.labels | {"line": self.line.number, "error": str(error)}


class RowTask(Task):
    """A table's cell: text, token ids or messages. The row's other cells join the result when the table is written."""

    def read(self) -> None:
        try:
            self._cell = json.loads(self.line.text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The messages are not valid JSON: {error}.") from None
        if isinstance(self._cell, list) and is_too_deep({"messages": self._cell}):
            raise ValueError(f"The messages are nested more deeply than the limit of {MAX_NESTING}.")
        if not self._cell or (isinstance(self._cell, str) and self._cell.isspace()):
            raise ValueError("The prompt is empty.")

    def start(self, llm: LLM, session: Session) -> list[Answer]:
        cell = self._cell
        if isinstance(cell, str) and self.defaults.chat and llm.has_chat_template:
            cell = [{"role": "user", "content": cell}]
        record = {"messages" if isinstance(cell[0], dict) else "prompt": cell}
        return [start_record(llm, session, record, self.defaults)]

    def fields_of(self, completions: Sequence[Completion]) -> Json:
        return {name: getattr(completions[0], name) for name in _SAMPLE_FIELDS}

    def fields_of_error(self, error: ValueError) -> Json:
        return {"error": str(error)}


def checked_record(given: Json) -> Json:
    """Without nulls, and with a `response_format` made into a `json_schema`."""
    record = whole_numbers(given)
    if ("prompt" in record) == ("messages" in record):
        raise ValueError("Expected either prompt or messages.")
    if "prompt" in record and record.get("tool_choice", "none") != "none":
        raise ValueError("tool_choice needs messages, and the line has a prompt.")
    if (schema := response_schema(Fields(record))) is not None:
        record["json_schema"] = schema
    return record


def start_record(llm: LLM, session: Session, record: Json, defaults: Defaults) -> Answer:
    sampling = defaults.sampling_beside(record) | {name: record[name] for name in record.keys() & SAMPLING_FIELDS}
    params = llm.get_default_sampling_params(**sampling)
    if "prompt" in record:
        return session.generate(record["prompt"], params)
    chat: Json = {name: record.get(name) for name in ("tools", "tool_choice")}
    variables = defaults.variables_under(record.get("chat_template_kwargs", {}))
    return session.chat(record["messages"], params, chat_template_kwargs=variables, **chat)


def result_fields(completion: Completion) -> Json:
    """As plain data. A request for several samples has all of them under `outputs` too."""
    samples = list(map(_sample_fields, completion.outputs))
    about_prompt = {name: getattr(completion, name) for name in _PROMPT_FIELDS}
    return samples[0] | about_prompt | ({"outputs": samples} if len(samples) > 1 else {})


def _sample_fields(sample: Completion) -> dict[str, Any]:
    calls = list(map(asdict, sample.tool_calls))
    return {name: getattr(sample, name) for name in _SAMPLE_FIELDS} | {"tool_calls": calls}
