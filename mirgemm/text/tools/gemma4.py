"""Gemma 4: `<|tool_call>call:NAME{key:<|"|>text<|"|>,count:3}<tool_call|>`. Keys are bare, and nothing is escaped."""

import json
import re
from collections.abc import Iterator, Sequence

from mirgemm.text.tools.flat import Field, without
from mirgemm.text.tools.format import JSON_STRING, Call, Schemas, Spell, ToolFormat, checked_call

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


def _notation(name: str, fields: Sequence[Field], spell: Spell) -> Iterator[str]:
    """The keys are sorted, as the template shows them. Any key up to the first required one may come first."""
    fields = sorted(fields)
    rest = [f'("," {name}_{index}){"" if each.required else "?"}' for index, each in enumerate(fields)]
    optional = next((index for index, each in enumerate(fields) if each.required), len(fields))
    ways = [" ".join([f"{name}_{first}", *rest[first + 1 :]]) for first in range(len(fields))][: optional + 1]
    yield f'{name}: "{{" ({" | ".join(ways)}) "}}"'
    for index, each in enumerate(fields):
        rule, key, quote = f"{name}_{index}", json.dumps(f"{each.name}:"), spell(_QUOTE)
        if each.is_string:
            yield f"{rule}: {key} {quote} {rule.upper()} {quote}"
            yield f"{rule.upper()}: {each.rule} {without(_QUOTE)}"
        else:
            yield f"{rule}: {key} {each.rule}"


GEMMA4 = ToolFormat(
    signs=("<|tool_call>",),
    opener="<|tool_call>",
    closer="<tool_call|>",
    marks=(_QUOTE,),
    parse=_parse,
    in_string=lambda body: '"' in _STRINGS.sub("", body),
    layout="<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    separator="",
    notation=_notation,
)
