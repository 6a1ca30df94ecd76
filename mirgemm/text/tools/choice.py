"""One request's tools, and what its `tool_choice` asks."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirgemm.text.schema import json_rule
from mirgemm.text.tokenizer import Tokenizer
from mirgemm.text.tools.format import Schemas, ToolFormat

ToolChoice = str | Mapping[str, Any] | None

_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    format: ToolFormat
    schemas: Schemas  # of the tools that may be called; with none, calls are not parsed
    required: bool = False
    several: bool = True

    @classmethod
    def of(cls, format: ToolFormat, tools: Sequence[Mapping[str, Any]] | None, choice: ToolChoice) -> "ToolUse":
        mode = choice.strip().lower() if isinstance(choice, str) else choice
        if mode in (None, "none") or (mode == "auto" and not tools):
            return cls(format, {})
        schemas = dict(map(_name_and_schema, tools or ()))
        if mode in ("auto", "required"):
            if not schemas:
                raise ValueError("tool_choice is 'required', and there are no tools.")
            return cls(format, schemas, required=mode == "required")
        function = choice.get("function", choice) if isinstance(choice, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            expected = "'auto', 'required', 'none' or {'type': 'function', 'function': {'name': ...}}"
            raise ValueError(f"tool_choice must be {expected}, not {reprlib.repr(choice)}.")
        if name not in schemas:
            raise ValueError(f"tool_choice names {reprlib.repr(name)}, and the tools are {reprlib.repr([*schemas])}.")
        return cls(format, {name: schemas[name]}, required=True, several=False)

    def rules(self, tokenizer: Tokenizer) -> str:
        """In Lark, the rule `calls` and those that it needs."""
        lines = []
        for index, (name, schema) in enumerate(self.schemas.items()):
            before, after = self.format.layout.split("ARGUMENTS")
            before, after = (self._spelled(text, tokenizer) for text in (before.replace("NAME", name), after))
            arguments = json_rule({**(schema or _NO_ARGUMENTS), "type": "object"}, f"The schema of {name} in tools")
            lines += [f"call{index}: {before} arguments{index} {after}", f"arguments{index}: {arguments}"]
        lines.append("call: " + " | ".join(f"call{index}" for index in range(len(self.schemas))))
        if self.several and self.format.separator is not None:
            return "\n".join([*lines, f"calls: call ({json.dumps(self.format.separator)} call)*"])
        return "\n".join([*lines, "calls: call"])

    def _spelled(self, text: str, tokenizer: Tokenizer) -> str:
        """A mark that the vocabulary has is its token, and the rest is literal text."""
        marks = self.format.all_marks
        tokens = {mark: token for mark in marks if (token := tokenizer.token_id(mark)) in tokenizer.added}
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, marks))})", text))
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else json.dumps(part) for part in parts)


def _name_and_schema(tool: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    function = tool.get("function", tool)
    if isinstance(function, Mapping):
        name, schema = function.get("name"), function.get("parameters") or {}
        if isinstance(name, str) and _NAME.fullmatch(name) and isinstance(schema, Mapping):
            return name, schema
    expected = "a function with a name of letters, digits and _.:/- and a JSON schema as its parameters"
    raise ValueError(f"Each of the tools must be {expected}, not {reprlib.repr(tool)}.")
