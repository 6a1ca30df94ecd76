"""A checkpoint's chat templates: from a conversation to a prompt, with nothing dropped in silence."""

import json
import logging
import re
import reprlib
from collections.abc import Callable, Mapping
from datetime import date, datetime
from typing import Any

from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.text import sandbox
from mirgemm.text.messages import Conversation, Message, normalized_messages, normalized_tools

# A label is added to a message to see where, and whether, the template prints it. No template changes these letters.
_LABEL = "qzlabel{}zq"
_LABELS = re.compile(_LABEL.format(r"(\w+?)"))
_log = logging.getLogger("mirgemm")

Render = Callable[..., str]  # takes the template's variables that are to change


class ChatTemplate:
    """`sources` has a "default", and perhaps a "tool_use". `blame` is the error for one that does not compile."""

    def __init__(
        self, sources: Mapping[str, str], special_tokens: Mapping[str, str], blame: type[Exception] = CheckpointError
    ) -> None:
        self.sources, self._special_tokens, self._blame = sources, special_tokens, blame
        self._has_warned = False

    @classmethod
    def load(cls, checkpoint: Checkpoint, special_tokens: Mapping[str, str]) -> "ChatTemplate | None":
        if checkpoint.folder is None:
            return None
        paths = {path.stem: path for path in checkpoint.folder.glob("additional_chat_templates/*.jinja")}
        if (path := checkpoint.folder / "chat_template.jinja").exists():
            paths["default"] = path
        sources = {}
        try:
            for path in checkpoint.folder / "chat_template.json", checkpoint.folder / "tokenizer_config.json":
                if "default" not in paths and (stored := checkpoint.json(path.name).get("chat_template")):
                    named = [{"name": "default", "template": stored}] if isinstance(stored, str) else stored
                    sources = {each["name"]: each["template"] for each in named}
            for name, path in paths.items():
                sources[name] = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError, KeyError, TypeError) as error:
            raise CheckpointError(f"The chat template in {path} cannot be read: {error!r}") from None
        return cls(sources, special_tokens) if sources else None

    def source(self, has_tools: bool) -> str:
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        if not isinstance(self.sources.get(name), str):
            raise CheckpointError(f"The checkpoint's chat templates are {list(self.sources)}; expected a 'default'.")
        return self.sources[name]

    def render(
        self, conversation: Conversation, tools: object, variables: Mapping[str, Any], needs_tools: bool = False
    ) -> str:
        """`variables` go to the template. Of them, `now`, a date or its ISO text, is what it takes for today, and
        `continue_final_message` ends the prompt inside the last message.

        A template that does not print the tools is an error with `needs_tools`, and otherwise a warning.
        """
        tools = normalized_tools(tools)
        source, continues = self.source(bool(tools)), bool(variables.get("continue_final_message"))
        if continues and variables.get("add_generation_prompt"):
            raise ValueError("Give continue_final_message or add_generation_prompt, not both.")
        defaults = {"add_generation_prompt": not continues, "documents": None, **self._special_tokens}
        moment = {"strftime_now": _moment(variables.get("now")).strftime}
        render = self._renderer(source, {**defaults, **moment, **variables, "tools": tools})

        messages = normalized_messages(conversation, source)
        try:
            shown = _labels_shown(render, messages, tools)
        except ValueError:
            if all(isinstance(message["content"], str) for message in messages):
                raise
            messages = list(map(_with_text_result, messages))  # this template takes a tool's result only as text
            shown = _labels_shown(render, messages, tools)
        if tools and "tools" not in shown:
            if needs_tools:
                raise ValueError("The chat template has no place for tools, so the model would not see them.")
            if not self._has_warned:
                _log.warning("The chat template has no place for tools: the model does not see them.")
            self._has_warned = True
        return _until_last_content(render, messages) if continues else render(messages=messages)

    def _renderer(self, source: str, variables: Mapping[str, Any]) -> Render:
        try:
            template = sandbox.compiled(source)
        except Exception as error:  # jinja2's, or Python's on the code that jinja2 made
            line = f", at line {error.lineno}" if hasattr(error, "source") and hasattr(error, "lineno") else ""
            raise self._blame(f"The chat template is not valid Jinja{line}: {error}") from None

        def render(**changes: object) -> str:
            try:
                return sandbox.rendered(template, {**variables, **changes})
            except Exception as error:  # a template is a program, and may fail in any way
                cause = _LABELS.sub("", str(error))
                raise ValueError(f"The chat template refused the conversation: {cause:.500}") from None

        return render


def _labels_shown(render: Render, messages: list[Message], tools: list[Mapping[str, Any]] | None) -> set[str]:
    """Renders a labelled copy of the conversation and tools, and refuses it if a message or a call is missing."""
    expected, labelled = dict[str, str](), []
    for index, message in enumerate(messages):
        subject, content = f"message {index}, whose role is {reprlib.repr(message['role'])}", message["content"]
        if calls := message.get("tool_calls"):  # templates may leave out the text beside a call, as they do reasoning
            names = [f"{index}x{place}" for place in range(len(calls))]
            expected |= {name: f"call {place} in the tool_calls of {subject}" for place, name in enumerate(names)}
            message = message | {"tool_calls": list(map(_labelled_function, calls, names))}
        elif content:
            expected[str(index)] = subject
            message = message | {"content": _labelled_content(content, _LABEL.format(index))}
        labelled.append(message)
    labelled_tools = tools and [_labelled_function(tool, "tools") for tool in tools]
    shown = set(_LABELS.findall(render(messages=labelled, tools=labelled_tools)))
    if dropped := [subject for name, subject in expected.items() if name not in shown]:
        raise ValueError(f"The chat template would drop {dropped[0]}.")
    return shown


def _labelled_content(content: object, label: str) -> object:
    if isinstance(content, Mapping):
        return {**content, label: label}
    return [*content, {label: label}] if isinstance(content, list | tuple) else f"{content}{label}"


def _labelled_function(item: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A tool or a call, with the label after its name and among any arguments."""
    label, changes = _LABEL.format(name), dict[str, Any]()
    if isinstance(item.get("function"), Mapping):
        changes["function"] = _labelled_function(item["function"], name)
    if isinstance(item.get("arguments"), Mapping):
        changes["arguments"] = {**item["arguments"], label: label}
    if "name" in item or not changes:
        changes["name"] = f"{item.get('name')}{label}"
    return {**item, **changes}


def _with_text_result(message: Message) -> Message:
    content = message["content"]
    return (
        message
        if isinstance(content, str)
        else message | {"content": json.dumps(content, ensure_ascii=False, default=str)}
    )


def _until_last_content(render: Render, messages: list[Message]) -> str:
    *earlier, last = messages
    label = _LABEL.format("end")
    prompt, found, rest = render(messages=[*earlier, last | {"content": f"{last['content']}{label} "}]).rpartition(
        label
    )
    if not found or "tool_calls" in last:
        raise ValueError("continue_final_message needs a last message that the chat template ends with text.")
    return prompt if rest.startswith(" ") else prompt.rstrip()  # as the template trims the content


def _moment(now: object) -> date:
    try:
        return now if isinstance(now, date) else datetime.now() if now is None else datetime.fromisoformat(str(now))
    except ValueError:
        raise ValueError(f"now must be a date, such as '2025-08-05', not {reprlib.repr(now)}.") from None
