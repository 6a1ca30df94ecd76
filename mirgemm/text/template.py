"""Chat templates, rendered as transformers renders them, in jinja2's sandbox."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mirgemm.model.checkpoint import Checkpoint, CheckpointError

Conversation = Sequence[Mapping[str, Any]]

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources, self._special_tokens = sources, special_tokens

    @classmethod
    def load(cls, checkpoint: Checkpoint, special_tokens: Mapping[str, str]) -> "ChatTemplate | None":
        if checkpoint.folder is None:
            return None
        path = checkpoint.folder / "chat_template.jinja"
        try:
            if path.exists():
                return cls({"default": path.read_text(encoding="utf-8-sig")}, special_tokens)
            for path in checkpoint.folder / "tokenizer_config.json", checkpoint.folder / "chat_template.json":
                if stored := checkpoint.json(path.name).get("chat_template"):
                    named = [{"name": "default", "template": stored}] if isinstance(stored, str) else stored
                    return cls({each["name"]: each["template"] for each in named}, special_tokens)
        except (OSError, UnicodeError, KeyError, TypeError) as error:
            raise CheckpointError(f"The chat template in {path} cannot be read: {error!r}") from None
        return None

    def render(self, conversation: Conversation, tools: object, variables: Mapping[str, Any]) -> str:
        """`variables["now"]`, a date or its ISO text, is what the template takes for today."""
        if not isinstance(conversation, list | tuple) or not conversation:
            raise ValueError(f"A conversation must be a list of messages, not {reprlib.repr(conversation)}.")
        if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
            raise ValueError(f"tools must be a list of JSON schemas, as dicts, not {reprlib.repr(tools)}.")
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise CheckpointError(f"The checkpoint's chat templates are {list(self._sources)}; expected a 'default'.")
        template = _compiled(self._sources[name])
        context = {
            **self._special_tokens,
            "strftime_now": _moment(variables.get("now")).strftime,
            "add_generation_prompt": True,
            "tools": tools,
            "documents": None,
            **variables,
            "messages": [_with_plain_content(_with_usual_role(message)) for message in conversation],
        }
        try:
            return template.render(context)
        except Exception as error:  # a template is a program, and may fail in any way
            raise ValueError(f"The chat template refused the conversation: {error}") from None


def _moment(now: object) -> date:
    try:
        return now if isinstance(now, date) else datetime.now() if now is None else datetime.fromisoformat(str(now))
    except ValueError:
        raise ValueError(f"now must be a date, such as '2025-08-05', not {reprlib.repr(now)}.") from None


def _with_usual_role(message: object) -> Mapping[str, Any]:
    """A template that looks for "user" would drop a message from "User" without a word."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"A message must be a dict with a role and content, not {reprlib.repr(message)}.")
    role = message["role"].strip().lower()
    return {**message, "role": role} if role in _USUAL_ROLES else message


def _with_plain_content(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Many templates would print a list of parts as Python source."""
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return {**message, "content": content or ""}
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return {**message, "content": "\n".join(part["text"] for part in content)}
    if message["role"] == "tool" and content is not None:
        return message  # a tool's result may be any JSON
    raise ValueError(f"A message's content must be text or a list of text parts, not {reprlib.repr(content)}.")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja2's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(source, {"raise_exception": _raise_exception})
    except TemplateSyntaxError as error:
        raise CheckpointError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from None
