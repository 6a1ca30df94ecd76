"""From messages and tools as OpenAI's clients write them to the one form that chat templates expect."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

Conversation = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

_USUAL_ROLES = "system", "developer", "user", "assistant", "tool"
_REASONING = "reasoning_content", "reasoning", "thinking"  # each template reads one of these


def normalized_messages(conversation: object, template: str) -> list[Message]:
    """Where the template's source shows that it does not know a role or calls of tools, they are said another way."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise ValueError(f"A conversation must be a list of messages, not {reprlib.repr(conversation)}.")
    knows_developer, knows_calls = "developer" in template, "tool_calls" in template
    messages = list(map(_message, conversation))
    for message in messages:
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
        if "tool_calls" in message and not knows_calls:
            lines = [message["content"], *map(_as_text, message.pop("tool_calls"))]
            message["content"] = "\n".join(filter(None, lines))
    return messages


def normalized_tools(tools: object) -> list[Mapping[str, Any]] | None:
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
        raise ValueError(f"tools must be a list of JSON schemas, as dicts, not {reprlib.repr(tools)}.")
    return list(tools) if tools else None


def _fields(value: Any) -> Any:
    """A dict without its nulls, also from the pydantic objects of OpenAI's client and from a `ToolCall`."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    elif is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, Mapping) else value


def _message(given: object) -> Message:
    message = _fields(given)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"A message must be a dict with a role and content, not {reprlib.repr(given)}.")
    # A template that looks for "user" would drop a message from "User".
    if (role := message["role"].strip().lower()) in _USUAL_ROLES:
        message["role"] = role
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise ValueError(f"A message's tool_calls must be a list, not {reprlib.repr(calls)}.")
    if calls := [*calls] or ([message.pop("function_call")] if "function_call" in message else []):
        message["tool_calls"] = list(map(_call, calls))
    reasoning = next(filter(None, [message.pop(name, None) for name in _REASONING]), None)
    absent = message.get("refusal", "") if role == "assistant" else None
    message["content"] = _content(message.get("content", absent), role)
    if reasoning:
        message |= dict.fromkeys(_REASONING, reasoning)
        if calls and message["content"]:
            del message["thinking"]  # gpt-oss's template refuses both
    return message


def _content(content: object, role: str) -> object:
    """Many templates would print a list of parts as Python source."""
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        texts = [_text_of(part, must_say_so=role == "tool") for part in content]
        if None not in texts and (texts or role != "tool"):
            return "\n".join(map(str, texts))
    if role == "tool" and content is not None:
        return content  # a tool's result may be any JSON
    raise ValueError(f"A message's content must be text or a list of text parts, not {reprlib.repr(content)}.")


def _text_of(part: object, must_say_so: bool) -> str | None:
    """A record in a tool's result may have a field `text` without being a text part."""
    if not isinstance(part, Mapping):
        return part if isinstance(part, str) and not must_say_so else None
    if must_say_so and not (part.get("type") == "text" and part.keys() <= {"type", "text", "cache_control"}):
        return None
    text = part.get("refusal" if part.get("type") == "refusal" else "text")
    return text if isinstance(text, str) else None


def _call(given: object) -> dict[str, Any]:
    """Templates look for the name and arguments in `function` or beside it, and expect the arguments as an object."""
    call = _fields(given)
    function = _fields(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"Each of a message's tool_calls must name a function, not {reprlib.repr(given)}.")
    name, arguments = function["name"], function.get("arguments", {})
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = arguments
    if not isinstance(parsed, Mapping | None):
        raise ValueError(f"In tool_calls, the arguments of {name} must be a JSON object: {reprlib.repr(arguments)}.")
    function = {"name": name, "arguments": parsed or {}}
    return {"type": "function", **call, **({} if "function" in call else function), "function": function}


def _as_text(call: Mapping[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False, default=str)}\n</tool_call>"
