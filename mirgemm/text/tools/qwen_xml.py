"""Qwen3-Coder and Qwen3.5: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mirgemm.text.tools.flat import Field, without
from mirgemm.text.tools.format import DECODER, Call, Schemas, Spell, ToolFormat, checked_call, in_json_string, json_call

_FUNCTION = re.compile(r"<function=([^<>\s]+)>(.*)</function>", re.DOTALL)
# A value may have the closing tag in it. The one that counts comes before another tag, or last.
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*+(?=<|\Z)", re.DOTALL)
_JSON = re.compile(r"\s*(<function=[^<>]*>\s*)?\{")
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # the templates print these


def _parse(body: str, schemas: Schemas) -> list[Call]:
    if not (function := _FUNCTION.fullmatch(body.strip())):
        return [json_call(body)]
    name, inside = function[1], function[2].strip()
    if inside.startswith("{"):
        return [checked_call(name, inside)]
    schema, members, end = schemas.get(name, {}), [], 0
    properties = schema.get("properties")
    while end < len(inside):
        if not (parameter := _PARAMETER.match(inside, end)):
            raise ValueError("Expected a parameter.")
        key, end = parameter[1], parameter.end()
        types = _types(properties.get(key), schema) if isinstance(properties, Mapping) else []
        members.append(f"{json.dumps(key, ensure_ascii=False)}: {_as_json(parameter[2], types)}")
    return [Call(name, f"{{{', '.join(members)}}}")]


def _types(schema: Any, root: Mapping[str, Any], depth: int = 4) -> list[object]:
    """The JSON types that a parameter's schema names."""
    if not isinstance(schema, Mapping) or not depth:
        return []
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        return _types(target, root, depth - 1)
    if kind := schema.get("type"):
        return kind if isinstance(kind, list) else [kind]
    if isinstance(values := schema.get("enum", [schema["const"]] if "const" in schema else None), list):
        return ["string" if isinstance(value, str) else "null" if value is None else "other" for value in values]
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    return [kind for each in options for kind in _types(each, root, depth - 1)] if isinstance(options, list) else []


def _as_json(text: str, types: list[object]) -> str:
    """Values are written without quotes, so only the schema can tell the string "7" from the number."""
    literal = _PYTHON.get(text.strip(), text.strip())
    if "string" not in types or (literal == "null" and "null" in types):
        try:
            DECODER.decode(literal)
            return literal
        except ValueError:
            pass
    return json.dumps(text, ensure_ascii=False)


def _in_string(body: str) -> bool:
    if _JSON.match(body):
        return in_json_string(body)
    return body.rfind("<parameter=") > body.rfind("</parameter>")


def _notation(name: str, fields: Sequence[Field], spell: Spell) -> Iterator[str]:
    yield f"{name}: " + " ".join(f"{name}_{index}{'' if each.required else '?'}" for index, each in enumerate(fields))
    for index, each in enumerate(fields):
        rule, opening, closing = f"{name}_{index}", spell(f"<parameter={each.name}>\n"), '"\\n</parameter>\\n"'
        if each.is_string:
            yield f"{rule}: {opening} {rule.upper()}"
            yield f"{rule.upper()}: ({each.rule} {without('</parameter>')}) {closing}"
        else:
            yield f"{rule}: {opening} {each.rule} {closing}"


QWEN_XML = ToolFormat(
    signs=("<parameter=", "<function="),
    opener="<tool_call>",
    closer="</tool_call>",
    parse=_parse,
    in_string=_in_string,
    layout="<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    notation=_notation,
    separator="\n",
)
