"""Schemas whose arguments are all strings, numbers or booleans.

llguidance follows a schema only as JSON. A format with a notation of its own can still be held to a flat schema in that
notation; for any other schema, the grammar has the model write JSON inside the format's marks.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mirgemm.text.schema import json_rule

_NOTES = {"title", "description", "default", "examples", "$schema"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_NOTES}
_NUMBER_KEYWORDS = {"type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_MOST_FIELDS = 32  # with optional ones, a grammar can be quadratic in their number


class Field(NamedTuple):
    name: str
    required: bool
    is_string: bool
    rule: str  # in Lark: a string's text with no quotes, as part of a terminal; or else JSON


def flat_fields(schema: Mapping[str, Any]) -> list[Field] | None:
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, Mapping) and isinstance(required, list) and schema.keys() <= _OBJECT_KEYWORDS):
        return None
    if not 0 < len(properties) <= _MOST_FIELDS or any(name not in [*properties] for name in required):
        return None
    fields = []
    for name, each in properties.items():
        if not (re.fullmatch(r"[\w-]+", str(name)) and isinstance(each, Mapping) and (rule := _rule(each))):
            return None
        fields.append(Field(str(name), name in required, each["type"] == "string", rule))
    return fields


def without(text: str) -> str:
    """In Lark, what is put after part of a terminal so that it cannot contain this text."""
    return f"& ~(/(?s:.*)/ {json.dumps(text)} /(?s:.*)/)"


def _rule(schema: Mapping[str, Any]) -> str | None:
    keywords, kind = schema.keys() - _NOTES, schema.get("type")
    if kind in ("integer", "number", "boolean") and keywords <= _NUMBER_KEYWORDS:
        return json_rule(schema, "A schema in tools")
    if kind != "string":
        return None
    if keywords == {"type", "enum"} and isinstance(values := schema["enum"], list):
        return f"({' | '.join(map(json.dumps, values))})" if values and all(type(v) is str for v in values) else None
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if keywords <= {"type", "minLength", "maxLength"} and re.fullmatch("[0-9]+,[0-9]*", lengths := f"{least},{most}"):
        return f"/(?s:.{{{lengths}}})/"
    return None
