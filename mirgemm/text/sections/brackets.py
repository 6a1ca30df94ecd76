"""`<think> reasoning </think> answer`."""

from collections.abc import Sequence

from mirgemm.text.sections.splitter import Section, Spans, Splitter
from mirgemm.text.tokenizer import Tokenizer

# The opening token, a label that follows it, and the closing token: of Qwen3 and its kin, Mistral, and Gemma 4.
BRACKETS = ("<think>", "", "</think>"), ("[THINK]", "", "[/THINK]"), ("<|channel>", "thought\n", "<channel|>")
_PROMPT_TAIL = 6  # a template that opens the reasoning itself does so this near its end


class Brackets(Splitter):
    """The opening token counts only before any of the answer, and the closing one only after the opening one."""

    def __init__(self, tokenizer: Tokenizer, opening: int, label: str, closing: int) -> None:
        super().__init__()
        self._tokenizer, self._opening, self._label, self._closing = tokenizer, opening, label, closing
        self.section, self.marks = Section.HEADER, (opening,)
        self._beside_mark = True  # where line breaks are layout
        self._label_so_far: str | None = None

    def follow(self, prompt: Sequence[int], continued: int) -> None:
        tail = list(prompt[-_PROMPT_TAIL - continued :])
        last = max((place for place, token in enumerate(tail) if token in (self._opening, self._closing)), default=None)
        if continued:
            self._beside_mark = False
        elif last is None or self._tokenizer.decode(tail[last + 1 :]).strip() not in ("", self._label.strip()):
            return
        if last is not None and tail[last] == self._opening:
            self.section, self.marks = Section.REASONING, (self._closing,)
            self._label_so_far = "" if last == len(tail) - 1 else None
        else:
            self.section, self.marks, self._beside_mark = Section.ANSWER, (), False

    def text(self, text: str) -> Spans:
        if self.section is Section.REASONING:
            if self._label_so_far is not None:
                text = self._label_so_far + text
                if len(text) < len(self._label) and self._label.startswith(text):
                    self._label_so_far = text
                    return ()
                text, self._label_so_far = text.removeprefix(self._label), None
        elif self._beside_mark:
            if not self.keeps_layout and not text.strip("\n"):
                return ()
            self.section, self.marks, self._beside_mark = Section.ANSWER, (), False
        return ((self.section, text),)

    def mark(self, token: int) -> Spans:
        if token == self._opening:
            self.section, self.marks, self._label_so_far = Section.REASONING, (self._closing,), ""
            return ()
        rest = self.close()
        self.section, self.marks, self._beside_mark = Section.ANSWER, (), True
        return rest

    def close(self) -> Spans:
        held, self._label_so_far = self._label_so_far, None
        return ((Section.REASONING, held),) if held and held != self._label.strip() else ()

    def closing(self, to_answer: bool) -> list[int]:
        return [self._closing]

    def rule(self, answer: str | None, calls: str | None) -> str:
        marks = {
            Section.HEADER: f"(<[{self._opening}]> <[{self._closing}]>)?",
            Section.REASONING: f"<[{self._closing}]>",
        }
        return f"{marks.get(self.section, '')} ({super().rule(answer, calls)})"
