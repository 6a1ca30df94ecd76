"""Mistral: `[TOOL_CALLS]NAME[ARGS]{...}`, and before 2025 `[TOOL_CALLS][{"name": ..., "arguments": {...}}]`."""

import re
from dataclasses import replace

from mirgemm.text.tools.format import Call, Schemas, ToolFormat, checked_call, json_calls, leading_json

_NAME = re.compile(r"\s*([\w.:/-]+)\s*(\[CALL_ID\]\w*)?(\[ARGS\])?")


def _parse(body: str, schemas: Schemas) -> list[Call | str]:
    if name := _NAME.match(body):
        arguments, rest = leading_json(body[name.end() :])
        return [checked_call(name[1], arguments), rest]
    calls, rest = json_calls(body.lstrip().removeprefix("["), ",")
    return [*calls, rest.lstrip().removeprefix("]")]


MISTRAL = ToolFormat(
    signs=("[ARGS]",),
    opener="[TOOL_CALLS]",
    marks=("[ARGS]", "[CALL_ID]"),
    parse=_parse,
    layout="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    separator="",
)
MISTRAL_LIST = replace(
    MISTRAL, signs=("[TOOL_CALLS]",), layout='[TOOL_CALLS] [{"name": "NAME", "arguments": ARGUMENTS}]', separator=None
)
