"""One request's tools, and what its `tool_choice` asks."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mirgemm.text.schema import json_rule
from mirgemm.text.tokenizer import Tokenizer
from mirgemm.text.tools.flat import flat_fields, without
from mirgemm.text.tools.format import JSON_STRING, Schemas, ToolFormat

ToolChoice = str | Mapping[str, Any] | None

_NAME = re.compile(r"[\w.:/-]{1,128}")
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


@dataclass(frozen=True)
class ToolUse:
    format: ToolFormat
    schemas: Schemas  # of the tools that may be called; with none, calls are not parsed
    required: bool = False
    several: bool = True
    strict: frozenset[str] = frozenset()  # tools whose schemas hold although no call is required

    @classmethod
    def of(cls, format: ToolFormat, tools: Sequence[Mapping[str, Any]] | None, choice: ToolChoice) -> "ToolUse":
        mode = choice.strip().lower() if isinstance(choice, str) else choice
        if mode in (None, "none") or (mode == "auto" and not tools):
            return cls(format, {})
        schemas = dict(map(_name_and_schema, tools or ()))
        if mode in ("auto", "required"):
            if not schemas:
                raise ValueError("tool_choice is 'required', and there are no tools.")
            if mode == "required":
                return cls(format, schemas, required=True)
            functions = (tool.get("function", tool) for tool in tools or ())
            return cls(format, schemas, strict=frozenset(each["name"] for each in functions if each.get("strict")))
        function = choice.get("function", choice) if isinstance(choice, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            expected = "'auto', 'required', 'none' or {'type': 'function', 'function': {'name': ...}}"
            raise ValueError(f"tool_choice must be {expected}, not {reprlib.repr(choice)}.")
        if name not in schemas:
            raise ValueError(f"tool_choice names {reprlib.repr(name)}, and the tools are {reprlib.repr([*schemas])}.")
        return cls(format, {name: schemas[name]}, required=True, several=False)

    def rules(self, tokenizer: Tokenizer) -> str:
        """In Lark, the rule `calls` and those that it needs."""
        format, spell = self.format, partial(self._spelled, tokenizer)
        lines = ["call: " + " | ".join(f"call{index}" for index in range(len(self.schemas)))]
        for index, (name, given) in enumerate(self.schemas.items()):
            schema = {"type": "object"} if self.strict and name not in self.strict else _closed(given)
            arguments = json_rule(schema, f"The schema of {name} in tools")
            if format.notation and (fields := flat_fields(schema)):
                lines += format.notation(f"flat{index}", fields, spell)
                arguments += f" | flat{index}"
            before, after = format.layout.split("ARGUMENTS")
            lines.append(f"call{index}: {spell(before.replace('NAME', name))} ({arguments}) {spell(after)}")
        more = f"({json.dumps(format.separator)} call)*" if self.several and format.separator is not None else ""
        optional = f"({spell(format.opener)})?" if format.bare and format.opener else ""
        return "\n".join([*lines, f"calls: {optional} call {more}"])

    def prose_rule(self) -> str:
        """In Lark, any text in which no call begins, and then perhaps `calls`."""
        if self.format.opener is None:
            return "/(?s:.*)/"
        bare = r"& ~/(?s:\s*\{.*)/" if self.format.bare else ""
        calls = "" if self.format.bare else "calls?"
        return f"PROSE {calls}\nPROSE: /(?s:.*)/ {without(self.format.opener)} {bare}"

    def _spelled(self, tokenizer: Tokenizer, text: str) -> str:
        """A mark that the vocabulary has is its token. The rest is cut where JSON's own lexemes end: llguidance's
        lexer never goes back, so one long literal would shut out an answer in JSON that begins as a call does."""
        marks = self.format.all_marks
        tokens = {mark: token for mark in marks if (token := tokenizer.token_id(mark)) in tokenizer.added}
        parts = filter(None, re.split(f"({'|'.join([*map(re.escape, marks), JSON_STRING])})", text))
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else json.dumps(part) for part in parts)


def _closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A schema that lists its properties allows others too, unless it says otherwise. A function takes no others."""
    properties, required = schema.get("properties", None if schema else {}), schema.get("required", [])
    is_listed = isinstance(properties, Mapping) and isinstance(required, list) and schema.keys() <= _PLAIN_KEYWORDS
    if is_listed and all(isinstance(name, str) and name in properties for name in required):
        return {**schema, "type": "object", "additionalProperties": False}
    return {**schema, "type": "object"}


def _name_and_schema(tool: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    function = tool.get("function", tool)
    if isinstance(function, Mapping):
        name, schema = function.get("name"), function.get("parameters") or {}
        if isinstance(name, str) and _NAME.fullmatch(name) and isinstance(schema, Mapping):
            return name, schema
    expected = "a function with a name of letters, digits and _.:/- and a JSON schema as its parameters"
    raise ValueError(f"Each of the tools must be {expected}, not {reprlib.repr(tool)}.")
