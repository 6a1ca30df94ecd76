"""JSON schemas as users write them, checked against the limits and made into rules for llguidance."""

import json
from collections.abc import Mapping
from typing import Any

MAX_SCHEMA_CHARACTERS = 262_144
MAX_NESTING = 100
MAX_OBJECTS = 5_000  # compiling is quadratic in an object's properties
# llguidance follows references by recursion, and overflows its stack between 1,000 and 2,500 schemas deep. A path can
# be no deeper than the number of objects that have a reference in them.
MAX_REFERRING_OBJECTS = 1_000

# With free white space, a model can pad an answer for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WRAPPER_KEYS = {"name", "description", "strict", "schema", "type"}


def json_rule(schema: Mapping[str, Any], subject: str) -> str:
    """In Lark, the JSON texts that fit the schema. `subject` is what an error calls it."""
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{subject} is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"{subject} has {len(text)} characters, and the limit is {MAX_SCHEMA_CHARACTERS}.")
    objects, referring = _count(schema, subject, MAX_NESTING)
    if objects > MAX_OBJECTS:
        raise ValueError(f"{subject} has {objects} objects, and the limit is {MAX_OBJECTS}.")
    if referring > MAX_REFERRING_OBJECTS:
        raise ValueError(f"{subject} has a $ref in {referring} objects, and the limit is {MAX_REFERRING_OBJECTS}.")
    plain = json.loads(text, object_hook=_with_tag_required)
    style = plain.get("x-guidance")
    return "%json " + json.dumps(plain | {"x-guidance": _STYLE | (style if isinstance(style, dict) else {})})


def unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema inside OpenAI's `response_format`, or its `{"name", "schema"}`. As a schema, that allows anything."""
    if schema.get("type") == "json_schema" and isinstance(schema.get("json_schema"), Mapping):
        schema = schema["json_schema"]
    if isinstance(schema.get("schema"), Mapping) and schema.keys() <= _WRAPPER_KEYS:
        return dict(schema["schema"])
    return schema


def _count(value: object, subject: str, depth: int) -> tuple[int, int]:
    """How many objects a value has, and how many of them have a `$ref` somewhere inside."""
    if not isinstance(value, Mapping | list | tuple):
        return 0, 0
    if not depth:
        raise ValueError(f"{subject} is nested more deeply than the limit of {MAX_NESTING}.")
    counts = [_count(item, subject, depth - 1) for item in (value.values() if isinstance(value, Mapping) else value)]
    objects, referring = sum(count[0] for count in counts), sum(count[1] for count in counts)
    if isinstance(value, Mapping):
        return objects + 1, referring + bool(referring or "$ref" in value)
    return objects, referring


def _with_tag_required(schema: dict[str, Any]) -> dict[str, Any]:
    """pydantic leaves a union's tag optional if it has a default. With the tag, at most one branch can fit."""
    discriminator, required = schema.get("discriminator"), schema.get("required", [])
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if isinstance(tag, str) and isinstance(schema.get("oneOf"), list) and isinstance(required, list):
        schema |= {"anyOf": schema.pop("oneOf"), "required": required if tag in required else [tag, *required]}
    return schema
