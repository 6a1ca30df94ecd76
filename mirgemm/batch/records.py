"""A record is a request as plain data: `prompt` or `messages`, and any sampling fields. A bad one harms no other."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from mirgemm import LLM, Answer, Completion, SamplingParams, Session
from mirgemm.devices import OutOfMemory

Record = Mapping[str, Any]
Tag = TypeVar("Tag")

SAMPLING_FIELDS = frozenset(field.name for field in fields(SamplingParams)) - {"logits_processors"}
FIELDS = SAMPLING_FIELDS | {"prompt", "messages", "tools", "chat_template_kwargs"}

_RESULT_FIELDS = "text", "reasoning", "finish_reason", "token_ids", "logprobs", "top_logprobs"
_PROMPT_FIELDS = "prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs"

_BATCHES_SUBMITTED = 2  # one that runs, and one that waits to take its places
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
    unread, seats = iter(records), llm.max_num_seqs
    window: deque[tuple[Tag, Answer | ValueError]] = deque()
    with llm.session() as session:
        while True:
            while session.unfinished < _BATCHES_SUBMITTED * seats and len(window) < _BATCHES_AHEAD * seats:
                if (item := next(unread, None)) is None:
                    break
                window.append((item[0], _start(llm, session, item[1], defaults)))
            if not window:
                return
            tag, oldest = window[0]
            if isinstance(oldest, ValueError) or oldest.done:
                window.popleft()
                yield tag, oldest if isinstance(oldest, ValueError) else _outcome(llm, oldest)
            else:
                session.wait()


def result_fields(completion: Completion) -> dict[str, Any]:
    """As plain data. A request for several samples has all of them under `outputs` too."""
    samples = [{name: getattr(sample, name) for name in _RESULT_FIELDS} for sample in completion.outputs]
    about_prompt = {name: getattr(completion, name) for name in _PROMPT_FIELDS}
    return samples[0] | about_prompt | ({"outputs": samples} if len(samples) > 1 else {})


def _outcome(llm: LLM, answer: Answer) -> Completion | Exception:
    """A request's own fault is its result. Any other error ends the run, so that it can be resumed."""
    if isinstance(answer.error, ValueError) and not isinstance(answer.error, OutOfMemory) and not llm.error:
        return answer.error
    return answer.result()


def _start(llm: LLM, session: Session, record: Record | ValueError, defaults: Defaults) -> Answer | ValueError:
    if isinstance(record, ValueError):
        return record
    # A table has a null for every field that a row lacks, and may have made floats of its integers.
    given = {name: _whole(value) for name, value in record.items() if value is not None}
    sampling = dict(defaults.sampling)
    if given.keys() & {"json_schema", "regex"}:
        sampling |= {"json_schema": None, "regex": None}
    sampling |= {name: given[name] for name in given.keys() & SAMPLING_FIELDS}
    try:
        params = llm.get_default_sampling_params(**sampling)
        if ("prompt" in given) == ("messages" in given):
            raise ValueError("Expected either prompt or messages.")
        if "prompt" in given:
            return session.generate(given["prompt"], params)
        variables = given.get("chat_template_kwargs", {})
        if isinstance(variables, Mapping):
            variables = {**defaults.chat_template_kwargs, **variables}
        return session.chat(given["messages"], params, tools=given.get("tools"), chat_template_kwargs=variables)
    except ValueError as error:
        return error.with_traceback(None)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
