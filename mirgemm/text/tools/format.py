"""What a format of tool calls consists of, and the pieces of JSON that most of them share."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mirgemm.text.tools.flat import Field

Spell = Callable[[str], str]  # from text with marks to Lark
Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name

JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_KEY = re.compile(rf"\s*[{{,]\s*({JSON_STRING})\s*:\s*")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


# Numbers are only checked: the arguments keep the model's own digits.
DECODER = json.JSONDecoder(parse_float=len, parse_int=len, parse_constant=_refuse)


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text


def in_json_string(text: str) -> bool:
    return text.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    signs: tuple[str, ...]  # a chat template or vocabulary with any of these has this format
    opener: str | None  # None where a call is a message of its own
    closer: str | None = None  # without one, a call lasts until the next opener or the end
    marks: tuple[str, ...] = ()  # others that may be tokens
    bare: bool = False  # whether an answer that begins with "{" may be a call
    # From the text between opener and closer to its calls, and any text after them. Raises ValueError.
    parse: Callable[[str, Schemas], Sequence[Call | str]]
    in_string: Callable[[str], bool] = in_json_string  # whether a mark after this part of a call is an argument's text
    layout: str  # of a call that a grammar enforces, around NAME and the JSON ARGUMENTS
    separator: str | None = None  # between two such calls; None if a reply has only one
    # If the format has another notation for ARGUMENTS: a Lark rule of the given name, and those that it needs.
    notation: Callable[[str, Sequence[Field], Spell], Iterable[str]] | None = None

    @property
    def all_marks(self) -> list[str]:
        return [mark for mark in (self.opener, self.closer, *self.marks) if mark]


def leading_json(text: str) -> tuple[str, str]:
    """The JSON value with which a text begins, and what follows it."""
    text = text.lstrip()
    end = DECODER.raw_decode(text)[1]
    return text[:end], text[end:]


def checked_call(name: object, arguments: str) -> Call:
    if isinstance(value := DECODER.decode(arguments), str):  # models sometimes encode the arguments twice
        arguments, value = value, DECODER.decode(value)
    if not isinstance(name, str) or not name or not isinstance(value, dict):
        raise ValueError("A call has a name, and an object of arguments.")
    return Call(name, arguments.strip())


def json_call(text: str) -> Call:
    """Reads `{"name": ..., "arguments": ...}`. Llama says "parameters"."""
    if not isinstance(DECODER.decode(text), dict):
        raise ValueError("A call is an object.")
    members, end = {}, 0
    while key := _KEY.match(text, end):
        end = DECODER.raw_decode(text, key.end())[1]
        members[json.loads(key[1])] = text[key.end() : end]
    arguments = members.pop("arguments", None) or members.pop("parameters", None)
    if arguments is None and members.keys() - {"name", "type", "id"}:
        raise ValueError("The arguments stand beside the name.")
    return checked_call(json.loads(members.get("name", "null")), "{}" if arguments in (None, "null") else arguments)


def json_calls(text: str, separator: str) -> tuple[list[Call], str]:
    """One call or more, and the text that follows them."""
    first, rest = leading_json(text)
    calls = [json_call(first)]
    while (following := rest.lstrip().removeprefix(separator).lstrip()).startswith("{"):
        value, rest = leading_json(following)
        calls.append(json_call(value))
    return calls, rest
