"""From a caller's prompts to the engine's requests, and from those back to completions."""

import reprlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mirgemm.completion import Completion
from mirgemm.engine.request import Request
from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.sampling_params import SamplingParams, is_integer
from mirgemm.text.answer import Answer
from mirgemm.text.grammar import Grammars
from mirgemm.text.reasoning import splitter_for
from mirgemm.text.template import ChatTemplate, Conversation
from mirgemm.text.tokenizer import Detokenizer, Tokenizer

Prompt = str | Sequence[int]

_DRAWING = {"temperature", "top_k", "top_p", "min_p"}
_CONTEXT_TOKENS = 8  # of a prompt, behind which its continuation is decoded


class Frontend:
    """Everything that can be wrong with a request is found here, before the engine sees it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.vocab_size = checkpoint.description.vocab_size
        self.context = checkpoint.description.max_positions  # until the KV cache has been sized
        self.tokenizer = Tokenizer.load(checkpoint)
        self.template = ChatTemplate.load(checkpoint, self.tokenizer.special_tokens) if self.tokenizer else None
        self.eos_ids = frozenset(token for token in _eos_ids(checkpoint, self.tokenizer) if token < self.vocab_size)
        self.name, self._generation_config = checkpoint.name, checkpoint.json("generation_config.json")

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

    def request(self, prompt: Prompt, params: SamplingParams, streamed: bool = False) -> Request:
        tokens = self.tokenizer_for("A prompt of text").encode(prompt) if isinstance(prompt, str) and prompt else prompt
        return self._request(self.checked(tokens), params, streamed, is_chat=False)

    def chat_request(
        self,
        conversation: Conversation,
        params: SamplingParams,
        tools: object = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        streamed: bool = False,
    ) -> Request:
        text = self.render(conversation, tools, {} if chat_template_kwargs is None else chat_template_kwargs)
        tokens = self.tokenizer_for("A chat").encode(text, add_special_tokens=False)
        return self._request(self.checked(tokens), params, streamed, is_chat=True)

    def render(self, conversation: Conversation, tools: object, variables: Mapping[str, Any]) -> str:
        self.tokenizer_for("A chat")
        if self.template is None:
            raise ValueError(f"A chat needs a chat template, and {self.name} has none. Give a plain prompt.")
        if not isinstance(variables, Mapping):
            raise ValueError(f"chat_template_kwargs must be a dict, not {reprlib.repr(variables)}.")
        return self.template.render(conversation, tools, variables)

    def checked(self, prompt: Any) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        try:
            if isinstance(prompt, bytes | Mapping) or (prompt and isinstance(prompt[0], bool)):
                raise TypeError
            tokens = array("q", list(prompt)).tolist()
        except (TypeError, OverflowError):
            raise ValueError(f"A prompt must be text or a list of token ids, not {reprlib.repr(prompt)}.") from None
        if not tokens:
            raise ValueError("The prompt is empty.")
        if len(tokens) > self.context:
            raise ValueError(f"The prompt has {len(tokens)} tokens, and max_model_len is {self.context}.")
        for token in min(tokens), max(tokens):
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"The prompt has the token id {token}; expected 0 to {self.vocab_size - 1}.")
        return tokens

    def _request(self, tokens: list[int], params: SamplingParams, streamed: bool, is_chat: bool) -> Request:
        answer = splitter = grammar = None
        if self.tokenizer or streamed or params.stop:
            tokenizer = self.tokenizer_for("A stream" if streamed else "A stop string")
            splitter = splitter_for(tokenizer, tokens) if is_chat else None
            detokenizer = Detokenizer(tokenizer, () if is_chat else tokens[-_CONTEXT_TOKENS:])
            answer = Answer(detokenizer, params.stop, splitter, streamed)
        if params.json_schema is not None or params.regex is not None:
            schema = None if params.json_schema is None else str(params.json_schema)
            grammar = self._grammars.new(schema, params.regex, splitter.opener if splitter else None)
        room = self.context - len(tokens)
        new_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        stop_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else self.eos_ids)}
        return Request(tokens, new_tokens, params, stop_tokens, answer, grammar)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer_for("A json_schema or regex"), self.vocab_size, self.eos_ids)

    def tokenizer_for(self, user: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{user} needs a tokenizer, and {self.name} has no tokenizer.json.")
        return self.tokenizer


def completion_of(request: Request) -> Completion:
    """Raises the error of a request that failed."""
    if request.error:
        raise request.error
    assert request.finish_reason is not None
    answer, scores, prompt_scores = request.answer, request.scores, request.prompt_scores
    return Completion(
        text="".join(answer.pieces) if answer else "",
        reasoning=answer.splitter.reasoning() if answer and answer.splitter else None,
        finish_reason=request.finish_reason,
        token_ids=request.generated,
        prompt_token_ids=request.tokens[: request.prompt_length].tolist(),
        logprobs=scores.chosen if scores else None,
        top_logprobs=scores.top if scores else None,
        prompt_logprobs=[None, *prompt_scores.chosen] if prompt_scores else None,
        prompt_top_logprobs=[None, *prompt_scores.top] if prompt_scores else None,
    )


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
