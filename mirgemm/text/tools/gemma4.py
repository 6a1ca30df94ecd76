"""Gemma 4: `<|tool_call>call:NAME{key:<|"|>text<|"|>,count:3}<tool_call|>`. Keys are bare, and nothing is escaped."""

import json
import re

from mirgemm.text.tools.format import JSON_STRING, Call, Schemas, ToolFormat, checked_call

_QUOTE = '<|"|>'
_CALL = re.compile(r"call:([^\s{]+)\s*(\{.*\})", re.DOTALL)
_STRING = rf'<\|"\|>(?P<text>.*?)<\|"\|>|(?<!<\|){JSON_STRING}'
_STRINGS = re.compile(_STRING, re.DOTALL)
_NOT_JSON = re.compile(rf'{_STRING}|(?<=[{{,])\s*+(?P<key>[^"<,:{{}}\[\]]++)(?=:)|(?P<none>\bNone\b)', re.DOTALL)


def _as_json(part: re.Match[str]) -> str:
    text = part["key"].strip() if part["key"] else part["text"]
    return "null" if part["none"] else part[0] if text is None else json.dumps(text, ensure_ascii=False)


def _parse(body: str, schemas: Schemas) -> list[Call]:
    if not (call := _CALL.fullmatch(body.strip())):
        raise ValueError("Expected call:NAME{...}.")
    return [checked_call(call[1], _NOT_JSON.sub(_as_json, call[2]))]


GEMMA4 = ToolFormat(
    signs=("<|tool_call>",),
    opener="<|tool_call>",
    closer="<tool_call|>",
    marks=(_QUOTE,),
    parse=_parse,
    in_string=lambda body: '"' in _STRINGS.sub("", body),
    layout="<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    separator="",
)
