"""Llama 3: `{"name": ..., "parameters": {...}}`, as the whole answer or after `<|python_tag|>`."""

from mirgemm.text.tools.format import Call, Schemas, ToolFormat, json_calls


def _parse(body: str, schemas: Schemas) -> list[Call | str]:
    calls, rest = json_calls(body, ";")
    if any(call.name not in schemas for call in calls):
        raise ValueError("With no mark, only a tool's name tells a call from an answer in JSON.")
    return [*calls, rest.removeprefix(";")]


LLAMA3 = ToolFormat(
    signs=("<|python_tag|>", "ipython"),
    opener="<|python_tag|>",
    bare=True,
    parse=_parse,
    layout='{"name": "NAME", "parameters": ARGUMENTS}',
)
