"""From a caller's prompts to the engine's requests, each with the answer that will take its results."""

import random
import reprlib
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

from mirgemm.answer import Answer
from mirgemm.engine.request import Request
from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.sampling_params import SamplingParams, is_integer
from mirgemm.text.constraint import Constraints
from mirgemm.text.messages import Conversation
from mirgemm.text.reply import Reply
from mirgemm.text.template import ChatTemplate
from mirgemm.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]

_DRAWING = {"temperature", "top_k", "top_p", "min_p"}


@dataclass(frozen=True)
class Chat:
    """The arguments of `LLM.chat` with these names."""

    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    _: KW_ONLY
    add_generation_prompt: bool | None = None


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
            return self._answer(None, self.checked(prompt), params, streamed, None)
        tokens = self.tokenizer_for("A prompt of text").encode(prompt, limit=self.context)
        return self._answer(prompt, self.checked(tokens), params, streamed, None)

    def chat_answer(self, conversation: Conversation, params: SamplingParams, chat: Chat, streamed: bool) -> Answer:
        text = self.render(conversation, chat)
        tokens = self.tokenizer_for("A chat").encode(text, add_special_tokens=False, limit=self.context)
        return self._answer(text, self.checked(tokens), params, streamed, chat)

    def render(self, conversation: Conversation, chat: Chat) -> str:
        self.tokenizer_for("A chat")
        if self.template is None:
            raise ValueError(f"A chat needs a chat template, and {self.name} has none. Give a plain prompt.")
        variables = {} if chat.chat_template_kwargs is None else chat.chat_template_kwargs
        if not isinstance(variables, Mapping):
            raise ValueError(f"chat_template_kwargs must be a dict, not {reprlib.repr(variables)}.")
        if chat.add_generation_prompt is not None:
            variables = {**variables, "add_generation_prompt": chat.add_generation_prompt}
        return self.template.render(conversation, chat.tools, variables)

    def tokenize(self, prompt: str | Conversation, add_special_tokens: bool, chat: Chat) -> list[int]:
        tokenizer = self.tokenizer_for("tokenize")
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, add_special_tokens)
        return tokenizer.encode(self.render(prompt, chat), add_special_tokens=False)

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
            tokens = array("q", list(given)).tolist()
        except (TypeError, OverflowError):
            raise ValueError(f"{subject} must be {expected}, not {reprlib.repr(given)}.") from None
        self._check_range(tokens, subject)
        return tokens

    def _check_range(self, tokens: Collection[int], subject: str) -> None:
        for token in min(tokens, default=0), max(tokens, default=0):
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"{subject} has the token id {token}; expected 0 to {self.vocab_size - 1}.")

    def _answer(
        self, text: str | None, tokens: list[int], params: SamplingParams, streamed: bool, chat: Chat | None
    ) -> Answer:
        self._check_range(params.logit_bias or (), "logit_bias")
        samples, is_chat, room = range(params.n), chat is not None, self.context - len(tokens)
        structured = params.json_schema is not None or params.regex is not None
        replies, constraints = [], []
        if self.tokenizer or params.stop:
            tokenizer = self.tokenizer_for("A stop string")
            stops = {name: getattr(params, name) for name in ("stop", "min_tokens", "include_stop_str_in_output")}
            replies = [Reply(tokenizer, tokens, is_chat=is_chat, structured=structured, **stops) for _ in samples]
        if structured:
            schema = None if params.json_schema is None else str(params.json_schema)
            constraints = [
                self._constraints.new(tokens, is_chat=is_chat, json_schema=schema, regex=params.regex) for _ in samples
            ]
        request = Request(
            tokens,
            new_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
            stop_tokens={*params.stop_token_ids, *(() if params.ignore_eos else self.eos_ids)},
            constraints=constraints,
            incremental=streamed or bool(params.stop),
            # In a chat, the first end-of-turn token ends the system message.
            shared_prefix=next((place for place, token in enumerate(tokens) if token in self.eos_ids), 0)
            if chat
            else 0,
        )
        return Answer(request, text, replies)

    @cached_property
    def _constraints(self) -> Constraints:
        return Constraints(self.tokenizer_for("A json_schema or regex"), self.vocab_size, self.eos_ids)

    def _special_id(self, name: str) -> int | None:
        return self.tokenizer.token_id(self.tokenizer.special_tokens.get(name)) if self.tokenizer else None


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
