"""How chat models set their reasoning apart. A splitter sorts one reply's tokens as they arrive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mirgemm.text.tokenizer import Tokenizer

# The opening token, a label that follows it, and the closing token: of Qwen3 and its kin, Mistral, and Gemma 4.
_BRACKETS = ("<think>", "", "</think>"), ("[THINK]", "", "[/THINK]"), ("<|channel>", "thought\n", "<channel|>")
_HARMONY = "<|channel|>", "<|message|>", "<|end|>"
_PROMPT_TAIL = 6  # a template that opens the reasoning itself does so this near its end


class Splitter(Protocol):
    answering: bool  # whether the next token, unless it is `opener`, belongs to the answer
    opener: int | None  # a token that may yet begin reasoning

    def is_answer(self, token: int) -> bool:
        """Takes the next token."""

    def reasoning(self) -> str | None: ...


def splitter_for(tokenizer: Tokenizer, prompt: Sequence[int]) -> Splitter | None:
    channel, message, end = map(tokenizer.token_id, _HARMONY)
    if channel is not None and message is not None and end is not None:
        return Channels(tokenizer, channel, message, end, prompt)
    for opening, label, closing in _BRACKETS:
        first, last = tokenizer.token_id(opening), tokenizer.token_id(closing)
        if first is not None and last is not None:
            return Brackets(tokenizer, first, label, last, prompt)
    return None


class Brackets:
    """`<think> reasoning </think> answer`. The opening token counts only before any of the answer."""

    def __init__(self, tokenizer: Tokenizer, opening: int, label: str, closing: int, prompt: Sequence[int]) -> None:
        self._tokenizer, self._label, self._closing = tokenizer, label, closing
        self._thoughts: list[int] = []
        tail = list(prompt[-_PROMPT_TAIL:])
        last = max((place for place, token in enumerate(tail) if token in (opening, closing)), default=None)
        ends_prompt = last is not None and tokenizer.decode(tail[last + 1 :]).strip() in ("", label.strip())
        self.answering = not (last is not None and ends_prompt and tail[last] == opening)
        self.opener = None if ends_prompt else opening
        self._just_closed = False

    def is_answer(self, token: int) -> bool:
        if not self.answering:
            self.answering = self._just_closed = token == self._closing
            if not self.answering:
                self._thoughts.append(token)
            return False
        if token == self.opener:
            self.answering, self.opener = False, None
            return False
        # Line breaks around the brackets are layout.
        if (self.opener is not None or self._just_closed) and set(self._tokenizer.decode([token])) == {"\n"}:
            return False
        self._just_closed, self.opener = False, None
        return True

    def reasoning(self) -> str | None:
        return self._tokenizer.decode(self._thoughts).removeprefix(self._label).strip() or None


@dataclass
class _Message:
    header: list[int]
    body: list[int]


class Channels:
    """gpt-oss's messages, `<|start|>assistant<|channel|>NAME<|message|> ... <|end|>`. The final channel answers."""

    opener: int | None = None

    def __init__(self, tokenizer: Tokenizer, channel: int, message: int, end: int, prompt: Sequence[int]) -> None:
        self._tokenizer, self._channel, self._message, self._end = tokenizer, channel, message, end
        self._others: list[_Message] = []
        self._header: list[int] | None = []
        self.answering = False
        start = next((place + 1 for place in reversed(range(len(prompt))) if prompt[place] == end), 0)
        for token in prompt[start:]:  # the prompt ends inside a message
            self.is_answer(token)

    def is_answer(self, token: int) -> bool:
        if token == self._end:
            self._header, self.answering = [], False
        elif self._header is None:
            if self.answering:
                return True
            self._others[-1].body.append(token)
        elif token == self._message:
            name = self._header[self._header.index(self._channel) :] if self._channel in self._header else []
            self.answering = self._tokenizer.decode(name).split()[:1] in (["final"], [])
            if not self.answering:
                self._others.append(_Message(self._header, []))
            self._header = None
        else:
            self._header.append(token)
        return False

    def reasoning(self) -> str | None:
        """A call of a tool keeps its recipient: `to=functions.NAME`, on a line before the arguments."""
        lines = []
        for message in self._others:
            header = self._tokenizer.backend.decode(message.header, skip_special_tokens=False).replace("<|", " ")
            lines += [word for word in header.split() if word.startswith("to=")]
            lines.append(self._tokenizer.decode(message.body))
        return "\n".join(lines) or None
