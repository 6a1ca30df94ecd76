"""One sample's tokens, as they arrive, made into text, reasoning and calls of tools.

    tokens -> Detokenizer -> Splitter -> reasoning
                                      -> Stops -> CallScanner -> text and calls

Every token takes this way by itself, so the result is the same however the tokens are grouped.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

from mirgemm.text.chat import PLAIN, Turn
from mirgemm.text.detokenizer import Detokenizer
from mirgemm.text.sections import Section, Splitter, splitter_for
from mirgemm.text.sections.splitter import Spans
from mirgemm.text.stops import Stops
from mirgemm.text.tokenizer import Tokenizer
from mirgemm.text.tools.format import Call
from mirgemm.text.tools.scanner import CallScanner


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning_tokens: int = 0


class Reply:
    """What has been given out is never taken back: no half of a character, of a stop string or of a call.

    `structured` says that a grammar has chosen every character of the answer, so that none is layout. `fits` says
    whether that grammar allows a text which a stop has cut.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        turn: Turn = PLAIN,
        *,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        include_stop_str_in_output: bool = False,
        skip_special_tokens: bool = True,
        structured: bool = False,
        fits: Callable[[str], bool] | None = None,
    ) -> None:
        is_chat, tools, continued = turn.is_chat, turn.tools, turn.continued
        self.token_count = 0  # up to the one that completed a stop string
        self.num_reasoning_tokens = 0
        self.stop_string: str | None = None
        self.tool_calls: list[ToolCall] = []
        self._prompt, self._min_tokens, self._fits = prompt, min_tokens, fits
        self._needs_call = bool(tools and tools.required)

        spellings = tokenizer.specials
        if skip_special_tokens:
            marks = map(tokenizer.token_id, tools.format.all_marks) if tools else ()
            spellings = {token: spellings[token] for token in marks if token in spellings}
        self._stops = None
        if stop:
            hidden = {token: name for token, name in tokenizer.specials.items() if token not in spellings}
            self._stops = Stops(stop, hidden, include_stop_str_in_output)
            spellings = spellings | self._stops.stand_ins
        self._detokenizer = Detokenizer(tokenizer, spellings)
        if continued or not is_chat:
            self._detokenizer.follow(prompt)
        self._detokenizer.at_start &= not structured
        self._splitter = splitter_for(tokenizer) if is_chat else Splitter()
        self._splitter.follow(prompt, continued)
        self._splitter.keeps_layout = structured
        self._scanner = CallScanner(tools.format, tools.schemas) if tools and tools.schemas else None

        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._given = 0, 0, 0, 0  # of the texts, thoughts, calls and tokens of reasoning
        self._spaces: list[str] = []  # after the reasoning so far, and dropped if it ends there
        self._message: list[str] = []  # to a tool
        self._has_answer = self._between_answers = False

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def reasoning(self) -> str | None:
        return "".join(self._thoughts) or None

    def is_valid(self) -> bool:
        """For a reply that a stop string or token has ended, perhaps before its grammar would have."""
        return bool(self.tool_calls) or (not self._needs_call and (self._fits is None or self._fits(self.text)))

    def add(self, token_ids: Iterable[int]) -> Piece:
        splitter, detokenizer = self._splitter, self._detokenizer
        for token in token_ids:
            if self.stop_string is not None:
                break
            self.token_count += 1
            if token in splitter.marks:
                self._flush_character()
                self._route(splitter.mark(token))
                detokenizer.at_start = not splitter.keeps_layout
            else:
                self.num_reasoning_tokens += splitter.section is Section.REASONING
                self._route(splitter.text(detokenizer.read(token)))
        return self._news()

    def finish(self) -> Piece:
        """Gives out what was held back."""
        if self.token_count:
            self._flush_character()
        self._route(self._splitter.close())
        if self._stops:
            self._scan(self._stops.flush())
        if self._scanner:
            self._keep(self._scanner.flush())
        return self._news()

    def _flush_character(self) -> None:
        if rest := self._detokenizer.flush():
            self._route(self._splitter.text(rest))

    def _route(self, spans: Spans) -> None:
        for section, text in spans:
            if self.stop_string is not None:
                return
            if text is None:
                self._end_message(section)
            elif section is Section.ANSWER:
                self._answer(text)
            elif section is Section.CALL and self._scanner:
                self._message.append(self._visible(text))
            else:
                self._think(self._visible(text))

    def _end_message(self, section: Section) -> None:
        if section is Section.ANSWER:
            self._between_answers = self._has_answer
        elif self._scanner and self._message:
            self._keep(self._scanner.add_message("".join(self._message)))
            self._message = []
        elif not self._spaces:
            self._spaces.append("\n")

    def _answer(self, text: str) -> None:
        if not text:
            return
        if self._between_answers:
            text, self._between_answers = "\n" + text, False
        self._has_answer = True
        if self._stops:
            text = self._stops.add(text, may_stop=self.token_count > self._min_tokens)
            self.stop_string = self._stops.found
        self._scan(text)

    def _scan(self, text: str) -> None:
        if self._scanner:
            self._keep(self._scanner.add(text))
        else:
            self._texts.append(text)

    def _keep(self, items: Iterable[Call | str]) -> None:
        for item in items:
            if isinstance(item, str):
                self._texts.append(item)
            else:
                self.tool_calls.append(ToolCall(self._id_of(item), *item))

    def _id_of(self, call: Call) -> str:
        """The same whenever the request is repeated. Mistral's templates insist on nine letters and digits."""
        digest = blake2b(array("q", self._prompt).tobytes())
        digest.update(ascii((len(self.tool_calls), call)).encode())
        return digest.hexdigest()[:9]

    def _think(self, text: str) -> None:
        if words := text.rstrip():
            self._thoughts.append("".join(self._spaces) + words if self._thoughts else words.lstrip())
            self._spaces = []
        if len(words) < len(text):
            self._spaces.append(text[len(words) :])

    def _visible(self, text: str) -> str:
        return self._stops.shown(text) if self._stops else text

    def _news(self) -> Piece:
        texts, thoughts, calls, tokens = self._given
        self._given = len(self._texts), len(self._thoughts), len(self.tool_calls), self.num_reasoning_tokens
        text, reasoning = "".join(self._texts[texts:]), "".join(self._thoughts[thoughts:])
        return Piece(text, reasoning, tuple(self.tool_calls[calls:]), self.num_reasoning_tokens - tokens)
