"""Which tokens may come next: llguidance follows a grammar, and a budget ends the reasoning."""

import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from mirgemm.extras import require
from mirgemm.text.chat import PLAIN, Turn
from mirgemm.text.schema import MAX_SCHEMA_CHARACTERS, json_rule, unwrapped
from mirgemm.text.sections import Section, Splitter, splitter_for
from mirgemm.text.tokenizer import Tokenizer

MAX_REGEX_CHARACTERS = 65_536
MAX_GRAMMAR_CHARACTERS = 4 * MAX_SCHEMA_CHARACTERS  # of all of a request's schemas or choices

# llguidance would otherwise force a literal's usual tokens, even a special token that its grammar then rejects.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ALL = 0xFFFFFFFF

# A step's masks that take longer than this, and as much again for every 32 of them, have a slow grammar among them.
_SLOW_STEP_SECONDS = 0.01
_SLOW_MASK_SECONDS = 0.002
_PROBATION = 16  # quick masks in a row, after which a slow grammar's are computed with the others again


class Constraints:
    """Makes constraints for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self.tokenizer, self.eos_ids = tokenizer, eos_ids
        self.size = max(vocab_size, tokenizer.backend.get_vocab_size())
        self.words = -(-self.size // 32)  # of a mask

    def new(
        self,
        prompt: Sequence[int],
        turn: Turn = PLAIN,
        *,
        json_schema: str | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        thinking_token_budget: int | None = None,
        may_wait: bool = False,
    ) -> "Constraint":
        """A required call takes the answer's place. Under "auto", a reply with a grammar may make calls instead."""
        tools = turn.tools
        required = bool(tools and tools.required)
        subject, answer = ("", None) if required else _answer_rule(json_schema, regex, choice)
        splitter = splitter_for(self.tokenizer) if turn.is_chat or not answer else Splitter()
        splitter.follow(prompt, turn.continued)
        if tools and tools.strict and not answer:
            answer = tools.prose_rule()
        splitter.keeps_layout = bool(answer or required)
        calls = tools.rules(self.tokenizer) if tools and tools.schemas and (answer or required) else None
        matcher = None
        if answer or calls:
            subject = " or ".join(filter(None, [subject, calls and "a schema in tools"]))
            start = splitter.rule(answer and "answer", calls and "calls")
            matcher = self._matcher(subject, f"start: {start}", answer and f"answer: {answer}", calls)
        to_answer = not matcher and not (tools and tools.schemas)
        return Constraint(self, splitter, matcher, subject, thinking_token_budget, to_answer, may_wait)

    def checker(
        self, json_schema: str | None = None, regex: str | None = None, choice: Sequence[str] | None = None
    ) -> Callable[[str], bool]:
        """Tells, once, whether the grammar allows an answer to end after a text."""
        subject, answer = _answer_rule(json_schema, regex, choice)
        matcher, tokens_of = self._matcher(subject, f"start: {answer}"), self.vocabulary.greedy_tokenize
        return lambda text: bool(matcher.consume_tokens(tokens_of(text)) and matcher.is_accepting())

    @cached_property
    def vocabulary(self) -> Any:
        """Takes about a second for a real tokenizer."""
        llguidance = require("llguidance", extra="structured")
        return llguidance.LLTokenizer(self.tokenizer.backend.to_str(), self.size, sorted(self.eos_ids) or None)

    def _matcher(self, subject: str, *rules: str | None) -> Any:
        """Compiled anew for each sample: copies of a matcher share one lexer, and its states run out."""
        llguidance, grammar = require("llguidance", extra="structured"), "\n".join(filter(None, [_OPTIONS, *rules]))
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"{subject} makes {len(grammar)} characters of grammar; at most {MAX_GRAMMAR_CHARACTERS}.")
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self.vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # shows a grammar that allows nothing
        if matcher.is_error():
            raise ValueError(f"{subject} cannot be used: {_cause(matcher.get_error())}")
        return matcher


class Constraint:
    """One sample's place in its grammar. The matcher sees the marks around the reasoning, and none of its words.

    One that `may_wait` and proves slow computes its masks on another thread, while its sequence sits out the steps.
    """

    def __init__(
        self,
        owner: Constraints,
        splitter: Splitter,
        matcher: Any,
        subject: str,
        budget: int | None,
        to_answer: bool,
        may_wait: bool,
    ) -> None:
        self._owner, self._splitter, self._matcher, self._subject = owner, splitter, matcher, subject
        self._budget, self._to_answer = budget, to_answer
        self._forced: list[int] = []
        self._may_wait, self._probation = may_wait, 0
        self._prepared: Future[np.ndarray] | None = None  # the next token's mask
        self._end_reasoning_if_due()

    @property
    def active(self) -> bool:
        """Whether the next token needs a mask."""
        return self._matcher is not None or bool(self._forced)

    @property
    def is_slow(self) -> bool:
        return self._probation > 0

    def prepare(self) -> bool:
        """Starts on the next token's mask, and returns whether it is ready."""
        self._prepared = self._prepared or _threads(os.getpid()).submit(self._mask_alone)
        return self._prepared.done()

    def accept(self, token: int) -> bool:
        """Takes each token, a stop token too. Returns whether the grammar is complete."""
        splitter, matcher, self._prepared = self._splitter, self._matcher, None
        is_mark, was_forced = token in splitter.marks, self._forced[:1] == [token]
        if splitter.section is Section.REASONING and not is_mark:
            self._budget = self._budget and self._budget - 1
        elif matcher is not None and (not matcher.consume_token(token) or matcher.is_error()):
            raise ValueError(f"The grammar of {self._subject} cannot be followed: {_cause(matcher.get_error())}")
        if is_mark:
            splitter.mark(token)
        elif splitter.section is Section.HEADER:
            splitter.text(self._owner.tokenizer.bytes_of(token).decode(errors="replace"))
        del self._forced[:was_forced]
        self._end_reasoning_if_due()
        return matcher is not None and matcher.is_stopped() and matcher.is_accepting()

    @staticmethod
    def masks(constraints: Sequence["Constraint"]) -> np.ndarray:
        """int32 [constraints, words]: bit t % 32 of word t // 32 says whether token t may come next."""
        masks, matchers = np.empty((len(constraints), constraints[0]._owner.words), np.uint32), []
        for row, each in enumerate(constraints):
            if each._prepared:
                masks[row] = each._prepared.result()
            elif not each._fill(masks[row]):
                matchers.append((each._matcher, row))
        began = perf_counter()
        if matchers:
            _executor(os.getpid()).unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks[0].nbytes, len(masks))
        was_slow = perf_counter() - began > _SLOW_STEP_SECONDS * (1 + len(matchers) / 32)
        for matcher, row in matchers:
            if matcher.is_error():  # whichever token is drawn, `accept` reports the error
                masks[row] = _ALL
            if was_slow and constraints[row]._may_wait:  # each computes one mask alone, which shows who it was
                constraints[row]._probation = 1
        return masks.view(np.int32)

    def _mask_alone(self) -> np.ndarray:
        mask, began = np.empty(self._owner.words, np.uint32), thread_time()
        if not self._fill(mask):
            self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if self._matcher.is_error():
                mask[:] = _ALL
        self._probation = _PROBATION if thread_time() - began > _SLOW_MASK_SECONDS else self._probation - 1
        return mask

    def _fill(self, mask: np.ndarray) -> bool:
        """Writes the mask, unless it is the matcher's to compute."""
        if self._forced:
            mask[:], flipped = 0, {self._forced[0]}
        elif self._matcher is None:
            mask[:], flipped = _ALL, set()
        elif self._splitter.section is Section.REASONING:  # it is free, but must lead to the answer
            mask[:], flipped = _ALL, {*self._owner.eos_ids, *self._splitter.marks} - {self._closer}
        else:
            return False
        for token in flipped:
            mask[token // 32] ^= np.uint32(1 << token % 32)
        return True

    @cached_property
    def _closer(self) -> int:
        return self._splitter.closing(to_answer=False)[0]

    def _end_reasoning_if_due(self) -> None:
        if self._budget == 0 and self._splitter.section is Section.REASONING and not self._forced:
            self._forced = self._splitter.closing(self._to_answer)


def check_grammar(json_schema: str | None, regex: str | None, choice: Sequence[str] | None) -> None:
    """Refuses a grammar that does not compile. It needs no model."""
    subject, answer = _answer_rule(json_schema, regex, choice)
    if answer and (error := require("llguidance", extra="structured").LLMatcher.validate_grammar(f"start: {answer}")):
        raise ValueError(f"{subject} cannot be used: {_cause(error)}")


def _answer_rule(json_schema: str | None, regex: str | None, choice: Sequence[str] | None) -> tuple[str, str | None]:
    """The argument that was given, and its rule in Lark."""
    if json_schema is not None:
        return "json_schema", json_rule(unwrapped(json.loads(json_schema)), "json_schema")
    if regex is not None:
        if len(regex) > MAX_REGEX_CHARACTERS:
            raise ValueError(f"regex has {len(regex)} characters, and the limit is {MAX_REGEX_CHARACTERS}.")
        return "regex", f"/{require('llguidance', extra='structured').regex_to_lark(regex, '')}/"
    if choice is not None:  # a terminal, since a rule can have only 2,000 alternatives
        return "choice", "CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choice))
    return "", None


def _cause(error: str) -> str:
    """llguidance's message, without its place in the grammar and the lines that it quotes."""
    message = re.split(r"\n\s*\d+ \| |\n<non-verbose", error)[0]
    return f"{' '.join(re.sub(r'^at [0-9()]+: ', '', message).split()):.300}"


@cache
def _executor(process: int) -> Any:
    """One for each process: a forked child has none of its parent's threads."""
    return require("llguidance", extra="structured").LLExecutor()


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="mirgemm grammar")
