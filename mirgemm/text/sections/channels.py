"""gpt-oss's messages: `<|start|>assistant<|channel|>NAME to=RECIPIENT<|message|> ... <|end|>`.

openai-harmony is not used: it downloads its vocabulary, and cannot take the checkpoint's.
"""

import re
from collections.abc import Sequence

from mirgemm.text.sections.splitter import Section, Spans, Splitter
from mirgemm.text.tokenizer import Tokenizer

HARMONY = "<|channel|>", "<|message|>", "<|end|>"
_MARKS = *HARMONY, "<|start|>", "<|constrain|>", "<|call|>", "<|return|>"
_LONGEST_HEADER = 256  # characters; past this, the model has left out `<|message|>`

_RECIPIENT = re.compile(r"\bto=([\w.:/-]+)")
_HEADER = re.compile(
    r"""(<\|start\|>\s*(assistant|\w*))? (\s*to=[\w.:/-]*)?
        (\s*<\|channel\|>\s*(analysis|commentary|final|\w*) (\s*to=[\w.:/-]*)?)*
        (\s*<\|constrain\|>\s*(json|\w*) | \s*json(?=\s*\{))?""",
    re.VERBOSE,
)
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


class Channels(Splitter):
    """The analysis channel is reasoning, a message to a recipient is a call, and any other message is the answer.

    The model sometimes leaves a mark out. Whatever stands in a header and is not part of one is the message's text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer, self._header = tokenizer, ""
        self._ids = {name: token for name in _MARKS if (token := tokenizer.token_id(name)) is not None}
        self._names = {token: name for name, token in self._ids.items()}
        self.section, self.marks = Section.HEADER, self._names

    def follow(self, prompt: Sequence[int], continued: int) -> None:
        openings = self._ids.get("<|start|>"), self._ids["<|channel|>"]
        start = next((place for place in reversed(range(len(prompt))) if prompt[place] in openings), len(prompt))
        for token in prompt[start:]:
            if token in self._names:
                self.mark(token)
            else:
                self.text(self._tokenizer.bytes_of(token).decode(errors="replace"))

    def text(self, text: str) -> Spans:
        if self.section is not Section.HEADER:
            return ((self.section, text),)
        self._header += text
        return self._end_unmarked_header() if len(self._header) > _LONGEST_HEADER else ()

    def mark(self, token: int) -> Spans:
        name, in_header = self._names[token], self.section is Section.HEADER
        if name == "<|message|>":
            return self._end_header(self._header) if in_header else ()
        if name == "<|constrain|>" and not in_header:
            return ()
        if in_header and name in ("<|channel|>", "<|constrain|>"):
            self._header += name
            return ()
        rest = self.close()
        self._header = name if name in ("<|start|>", "<|channel|>") else ""
        return rest

    def close(self) -> Spans:
        rest = self._end_unmarked_header() if self.section is Section.HEADER else ()
        ended, self.section = self.section, Section.HEADER
        return *rest, (ended, None)

    def closing(self, to_answer: bool) -> list[int]:
        opening = "<|start|>assistant" * ("<|start|>" in self._ids) + "<|channel|>final<|message|>"
        return self._tokenizer.encode("<|end|>" + opening * to_answer, add_special_tokens=False)

    def rule(self, answer: str | None, calls: str | None) -> str:
        channel, message, end, start, constrain = (
            f"<[{self._ids[name]}]>" if name in self._ids else '""' for name in _MARKS[:5]
        )
        ending = f'{end} ({start} "assistant")?'
        final = answer and f'{channel} "final" (" "? {constrain} "json")? {message} {answer}'
        if self.section is Section.HEADER:
            return f'({channel} "analysis" {message} {ending})? ({super().rule(final, calls)})'
        if self.section is Section.ANSWER:
            return super().rule(answer, calls and f"{ending} {calls}")
        return f"{ending} ({super().rule(final, calls)})"

    def _end_header(self, header: str) -> Spans:
        self._header = ""
        if (recipient := _RECIPIENT.search(header)) and recipient[1] not in ("user", "assistant", "all"):
            self.section = Section.CALL
            return ((Section.CALL, f"{recipient[0]}\n"),)
        self.section = Section.REASONING if _ANALYSIS.search(header) else Section.ANSWER
        return ()

    def _end_unmarked_header(self) -> Spans:
        text = self._header
        size = header.end() if (header := _HEADER.match(text)) else 0
        opening = self._end_header(text[:size])
        return *opening, (self.section, text[size:].lstrip() if size else text)
