"""From a conversation and the arguments of `chat` to a prompt, and to how its reply is to be read."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from mirgemm.text.messages import Conversation, normalized_messages, normalized_tools
from mirgemm.text.template import ChatTemplate
from mirgemm.text.tokenizer import Tokenizer
from mirgemm.text.tools import format_for
from mirgemm.text.tools.choice import ToolChoice, ToolUse

_CONTINUED_CHARACTERS = 1 << 18  # of a last message, in which an open mark of reasoning is looked for


@dataclass(frozen=True)
class Turn:
    """How the reply to a prompt is read."""

    is_chat: bool = False
    tools: ToolUse | None = None
    continued: int = 0  # how many of the prompt's last tokens are the reply's own beginning


PLAIN = Turn()


@dataclass(frozen=True)
class Chat:
    """The arguments of `LLM.chat` with these names."""

    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    _: KW_ONLY
    tool_choice: ToolChoice = None
    chat_template: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def prompt(self, conversation: Conversation, tokenizer: Tokenizer, own: ChatTemplate | None) -> tuple[str, Turn]:
        """`own` is the checkpoint's template."""
        template, variables = self._template(tokenizer, own), self._variables()
        tools = normalized_tools(variables.get("tools", self.tools))
        use = ToolUse.of(format_for(template.source(bool(tools)), tokenizer), tools, self.tool_choice)
        text = template.render(conversation, tools, variables, needs_tools=bool(use.schemas) and not use.required)
        continued = 0
        if variables.get("continue_final_message"):
            (last,) = normalized_messages(conversation[-1:], "")
            continued = len(tokenizer.encode(str(last["content"])[-_CONTINUED_CHARACTERS:], add_special_tokens=False))
        return text, Turn(True, use, continued)

    def _template(self, tokenizer: Tokenizer, own: ChatTemplate | None) -> ChatTemplate:
        given = self.chat_template
        if given is None and own is not None:
            return own
        if not isinstance(given, str):
            raise ValueError(f"chat_template must be Jinja source, not {reprlib.repr(given)}.")
        source = own.sources.get(given, given) if own else given
        if "{" not in source:
            raise ValueError(f"chat_template must be Jinja source or a template's name, not {reprlib.repr(given)}.")
        return ChatTemplate({"default": source}, tokenizer.special_tokens, blame=ValueError)

    def _variables(self) -> dict[str, Any]:
        given = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not isinstance(given, Mapping):
            raise ValueError(f"chat_template_kwargs must be a dict, not {reprlib.repr(given)}.")
        variables = dict(given)
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        if self.continue_final_message:
            variables["continue_final_message"] = True
        return variables
