"""From a caller's prompts to the engine's requests, each with the answer that will take its results."""

import math
import random
import reprlib
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from mirgemm.answer import Answer
from mirgemm.engine.request import Request
from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.sampling_params import GRAMMARS, SamplingParams, is_integer
from mirgemm.text.chat import PLAIN, Chat, Turn
from mirgemm.text.constraint import Constraint, Constraints
from mirgemm.text.messages import Conversation
from mirgemm.text.reply import Reply
from mirgemm.text.template import ChatTemplate
from mirgemm.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]

_DRAWING = {"temperature", "top_k", "top_p", "min_p"}


class Frontend:
    """Everything that can be wrong with a request is found here, before the engine sees it. Any thread may call it."""

    def __init__(self, checkpoint: Checkpoint, seed: int | None = None) -> None:
        self.vocab_size = checkpoint.description.vocab_size
        self.context = checkpoint.description.max_positions  # until the KV cache has been sized
        self.tokenizer = Tokenizer.load(checkpoint)
        self.template = ChatTemplate.load(checkpoint, self.tokenizer.special_tokens) if self.tokenizer else None
        self.eos_ids = frozenset(token for token in _eos_ids(checkpoint, self.tokenizer) if token < self.vocab_size)
        self.bos_id, eos_id = self._special_id("bos_token"), self._special_id("eos_token")
        self.eos_id = min(self.eos_ids, default=None) if eos_id is None else eos_id
        self.name, self._generation_config = checkpoint.name, checkpoint.json("generation_config.json")
        self._suppressed = dict.fromkeys(_suppressed_ids(checkpoint), -math.inf)
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed % 2**64)

    @cached_property
    def default_params(self) -> SamplingParams:
        """As in transformers, a checkpoint that does not ask for sampling is greedy."""
        config = {name: value for name, value in self._generation_config.items() if value is not None}
        names = {"max_new_tokens": "max_tokens", "repetition_penalty": "repetition_penalty"}
        policy = {ours: config[theirs] for theirs, ours in names.items() if theirs in config}
        if config.get("do_sample", "temperature" in config):
            policy |= {name: config[name] for name in _DRAWING & config.keys()}
        else:
            policy["temperature"] = 0
        try:
            return SamplingParams(**policy)
        except ValueError as error:
            raise CheckpointError(f"{self.name}: generation_config.json: {error}") from None

    def params(self, fields: Mapping[str, Any]) -> SamplingParams:
        """From flags or a line of a file. The checkpoint's policy stands unless they say how to draw."""
        return SamplingParams(**fields) if _DRAWING & fields.keys() else replace(self.default_params, **fields)

    def answer(self, prompt: Any, params: SamplingParams, streamed: bool) -> Answer:
        if not (isinstance(prompt, str) and prompt):
            return self._answer(None, self.checked(prompt), params, streamed, PLAIN)
        tokens = self.tokenizer_for("A prompt of text").encode(prompt, limit=self.context)
        return self._answer(prompt, self.checked(tokens), params, streamed, PLAIN)

    def chat_answer(self, conversation: Conversation, params: SamplingParams, chat: Chat, streamed: bool) -> Answer:
        text, turn = self.render(conversation, chat)
        tokens = self.tokenizer_for("A chat").encode(text, add_special_tokens=False, limit=self.context)
        return self._answer(text, self.checked(tokens), params, streamed, turn)

    def render(self, conversation: Conversation, chat: Chat) -> tuple[str, Turn]:
        tokenizer = self.tokenizer_for("A chat")
        if self.template is None and chat.chat_template is None:
            raise ValueError(f"A chat needs a chat template, and {self.name} has none. Give a plain prompt.")
        return chat.prompt(conversation, tokenizer, self.template)

    def tokenize(self, prompt: str | Conversation, add_special_tokens: bool, chat: Chat) -> list[int]:
        tokenizer = self.tokenizer_for("tokenize")
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, add_special_tokens)
        return tokenizer.encode(self.render(prompt, chat)[0], add_special_tokens=False)

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        tokens = self._token_ids(token_ids, "token_ids", "a list of token ids")
        return self.tokenizer_for("detokenize").decode(tokens, skip_special_tokens)

    def checked(self, prompt: Any) -> list[int]:
        if isinstance(prompt, list | tuple) and len(prompt) > self.context:
            tokens = prompt  # too long, whatever is in it
        elif not (tokens := self._token_ids(prompt, "The prompt", "text or a list of token ids")):
            raise ValueError("The prompt is empty.")
        if len(tokens) > self.context:
            raise ValueError(f"The prompt has {len(tokens)} tokens, and max_model_len is {self.context}.")
        return list(tokens)

    def tokenizer_for(self, user: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{user} needs a tokenizer, and {self.name} has no tokenizer.json.")
        return self.tokenizer

    def _token_ids(self, given: Any, subject: str, expected: str) -> list[int]:
        given = given.tolist() if hasattr(given, "tolist") else given
        try:
            if isinstance(given, bytes | Mapping) or (given and isinstance(given[0], bool)):
                raise TypeError
            given = list(given)
            tokens = np.frombuffer(struct.pack(f"{len(given)}q", *given), np.int64)
        except (TypeError, struct.error):
            raise ValueError(f"{subject} must be {expected}, not {reprlib.repr(given)}.") from None
        self._check_range((tokens.min(initial=0), tokens.max(initial=0)), subject)
        return cast(list[int], tokens.tolist())

    def _check_range(self, tokens: Collection[int], subject: str) -> None:
        for token in min(tokens, default=0), max(tokens, default=0):
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"{subject} has the token id {token}; expected 0 to {self.vocab_size - 1}.")

    def _answer(
        self, text: str | None, tokens: list[int], params: SamplingParams, streamed: bool, turn: Turn
    ) -> Answer:
        self._check_range(params.logit_bias or (), "logit_bias")
        if self._suppressed:
            params = replace(params, logit_bias={**(params.logit_bias or {}), **self._suppressed})
        samples, room = range(params.n), self.context - len(tokens)
        replies = [self._reply(tokens, turn, params) for _ in samples] if self.tokenizer or params.stop else []
        has_rules = _grammar_of(params) or (turn.tools and (turn.tools.required or turn.tools.strict))
        is_constrained = has_rules or params.thinking_token_budget is not None
        # In a chat, the first end-of-turn token ends the system message.
        turn_ends = (place for place, token in enumerate(tokens if turn.is_chat else ()) if token in self.eos_ids)
        shared = params.prompt_logprobs_start - 1 if params.prompt_logprobs_start else next(turn_ends, 0)
        request = Request(
            tokens,
            new_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
            stop_tokens={*params.stop_token_ids, *(() if params.ignore_eos else self.eos_ids)},
            constraints=[self._constraint(tokens, turn, params, streamed) for _ in samples] if is_constrained else [],
            incremental=streamed or bool(params.stop),
            shared_prefix=shared,
        )
        return Answer(request, text, replies)

    def _reply(self, tokens: list[int], turn: Turn, params: SamplingParams) -> Reply:
        grammar = _grammar_of(params)
        may_be_cut = grammar and (params.stop or params.stop_token_ids)
        return Reply(
            self.tokenizer_for("A stop string"),
            tokens,
            turn,
            stop=params.stop,
            min_tokens=params.min_tokens,
            include_stop_str_in_output=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            structured=bool(grammar),
            fits=self._constraints.checker(**grammar) if may_be_cut else None,
        )

    def _constraint(self, tokens: list[int], turn: Turn, params: SamplingParams, streamed: bool) -> Constraint:
        """Only a stream waits for a slow mask: how other requests are batched must not depend on timing."""
        budget = params.thinking_token_budget
        return self._constraints.new(
            tokens, turn, thinking_token_budget=budget, may_wait=streamed, **_grammar_of(params)
        )

    @cached_property
    def _constraints(self) -> Constraints:
        tokenizer = self.tokenizer_for("A json_schema, regex, choice or thinking_token_budget")
        return Constraints(tokenizer, self.vocab_size, self.eos_ids)

    def _special_id(self, name: str) -> int | None:
        return self.tokenizer.token_id(self.tokenizer.special_tokens.get(name)) if self.tokenizer else None


def _grammar_of(params: SamplingParams) -> dict[str, Any]:
    return {name: value for name in GRAMMARS if (value := getattr(params, name)) is not None}


def _suppressed_ids(checkpoint: Checkpoint) -> list[int]:
    ids = checkpoint.json("generation_config.json").get("suppress_tokens") or []
    if not isinstance(ids, list) or not all(map(is_integer, ids)):
        raise CheckpointError(f"{checkpoint.name}: suppress_tokens is {reprlib.repr(ids)}; expected token ids")
    return [token for token in ids if 0 <= token < checkpoint.description.vocab_size]


def _eos_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> Iterable[int]:
    config = checkpoint.json("config.json")
    for source in checkpoint.json("generation_config.json"), config, config.get("text_config") or {}:
        if (ids := source.get("eos_token_id")) is not None:
            ids = ids if isinstance(ids, list) else [ids]
            if not all(map(is_integer, ids)):
                raise CheckpointError(f"{checkpoint.name}: eos_token_id is {ids!r}; expected token ids")
            yield from (token for token in ids if token >= 0)
            break
    if tokenizer:
        # gpt-oss ends an answer with one token and a call of a tool with another; its first configs list only one.
        names = tokenizer.special_tokens.get("eos_token"), "<|return|>", "<|call|>"
        yield from (token for token in map(tokenizer.token_id, names) if token is not None)
