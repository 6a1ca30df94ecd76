"""A splitter sorts one reply into sections as its tokens arrive. The text and the grammar each follow their own."""

from collections.abc import Collection, Sequence
from enum import Enum, auto


class Section(Enum):
    HEADER = auto()  # it is not yet known what follows
    REASONING = auto()
    ANSWER = auto()
    CALL = auto()  # a message to a tool: `to=RECIPIENT`, a line break, and the arguments


Spans = Sequence[tuple[Section, str | None]]  # None ends a message of that section


class Splitter:
    """This one is for a model that has no marks: all that it says is its answer.

    A token in `marks` goes to `mark`, and the text of any other to `text`.
    """

    def __init__(self) -> None:
        self.section = Section.ANSWER
        self.marks: Collection[int] = ()
        self.keeps_layout = False  # under a grammar, line breaks around the marks belong to the answer

    def follow(self, prompt: Sequence[int], continued: int) -> None:
        """Finds the section in which a prompt ends. About `continued` of its tokens are the reply's own beginning."""

    def text(self, text: str) -> Spans:
        return ((self.section, text),)

    def mark(self, token: int) -> Spans:
        raise NotImplementedError

    def close(self) -> Spans:
        return ()

    def closing(self, to_answer: bool) -> list[int]:
        """The tokens that end the reasoning, and with `to_answer` lead on to the answer."""
        raise NotImplementedError

    def rule(self, answer: str | None, calls: str | None) -> str:
        """In Lark, the rest of a reply that has this answer or these calls, leaving out the words of its reasoning."""
        return " | ".join(filter(None, (answer, calls)))
