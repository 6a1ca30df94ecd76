"""From what an LLM gives to OpenAI's responses, whole or as the chunks of a stream."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mirgemm.completion import Completion, Delta
from mirgemm.server.logprobs import CompletionLogprobs, Vocabulary, chat_logprobs
from mirgemm.server.requests import Job

Json = dict[str, Any]

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass
class _Choice:
    calls: int = 0
    logprobs: CompletionLogprobs | None = None


class Responder:
    """Writes the response to one job. Choice `n * p + i` is sample i of prompt p."""

    def __init__(self, job: Job, model: str, vocabulary: Vocabulary, id: str, created: int) -> None:
        self._job, self._vocabulary = job, vocabulary
        self._choices: dict[int, _Choice] = {}
        self._prompts: dict[int, tuple[int, int]] = {}  # each one's tokens, and how many of them were cached
        self._completion_tokens = self._reasoning_tokens = 0
        prefix, kind = (
            ("chatcmpl", "chat.completion" + ".chunk" * job.stream) if job.chat else ("cmpl", "text_completion")
        )
        self._head = {"id": f"{prefix}-{id}", "object": kind, "created": created, "model": model}
        # All but its choice is the same in every chunk, and so is encoded once.
        chunk = encode(self._head | ({"usage": None} if job.include_usage else {}))
        self._opening = f'data: {chunk[:-1]},"choices":['

    def whole(self, results: Sequence[Completion]) -> Json:
        """From one result for each prompt."""
        choices = [self._choice(prompt, each) for prompt, result in enumerate(results) for each in result.outputs]
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, prompt: int, delta: Delta) -> str:
        """As server-sent events; none if the delta has nothing to show."""
        known = len(self._choices)
        choice, choices = self._choice(prompt, delta), []
        if self._job.chat and len(self._choices) > known:  # OpenAI's client counts a first chunk's logprobs twice
            role = {"role": "assistant", "content": ""}
            choices.append({"index": choice["index"], "delta": role, "logprobs": None, "finish_reason": None})
        if choice.get("delta") or choice.get("text") or choice["logprobs"] or choice["finish_reason"]:
            choices.append(choice)
        return "".join([f"{self._opening}{encode(each)}]}}\n\n" for each in choices])

    def last_events(self) -> str:
        usage = event_of(self._head | {"choices": [], "usage": self._usage()}) if self._job.include_usage else ""
        return usage + "data: [DONE]\n\n"

    def _choice(self, prompt: int, part: Completion | Delta) -> Json:
        job = self._job
        index = prompt * job.params.n + part.index
        if is_first := index not in self._choices:
            self._choices[index] = _Choice()
            if not part.index:
                self._prompts[prompt] = len(part.prompt_token_ids or ()), part.num_cached_tokens or 0
        self._completion_tokens += len(part.token_ids)
        self._reasoning_tokens += part.num_reasoning_tokens
        if job.chat:
            content = self._message(self._choices[index], part)
        else:
            content = self._text(self._choices[index], part, job.prompts[prompt] if is_first and job.echo else None)
        choice = {"index": index, **content, "finish_reason": part.finish_reason}
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        return choice

    def _message(self, choice: _Choice, part: Completion | Delta) -> Json:
        job = self._job
        message: Json = {"content": part.text} if part.text else {}
        if not job.stream:
            message = {"role": "assistant", "content": None if part.tool_calls else "", "refusal": None} | message
        if part.reasoning:  # clients read one or the other
            message["reasoning"] = message["reasoning_content"] = part.reasoning
        for call in part.tool_calls if job.parallel_tool_calls else part.tool_calls[: 1 - choice.calls]:
            function = {"name": call.name, "arguments": call.arguments}
            place = {"index": choice.calls} if job.stream else {}
            message.setdefault("tool_calls", []).append(
                place | {"id": call.id, "type": "function", "function": function}
            )
            choice.calls += 1
        logprobs = None
        if job.params.logprobs is not None:
            logprobs = chat_logprobs(self._vocabulary, part.token_ids, part.logprobs or (), part.top_logprobs or ())
        return {"delta" if job.stream else "message": message, "logprobs": logprobs}

    def _text(self, choice: _Choice, part: Completion | Delta, echo: str | Sequence[int] | None) -> Json:
        params, shown = self._job.params, echo if isinstance(echo, str) else ""
        if isinstance(echo, list):
            data = (self._vocabulary.token_bytes(token, params.skip_special_tokens) for token in echo)
            shown = b"".join(data).decode(errors="replace")
        if params.logprobs is None:
            return {"text": shown + part.text, "logprobs": None}
        logprobs = choice.logprobs = choice.logprobs or CompletionLogprobs(self._vocabulary, params.skip_special_tokens)
        if echo is not None:
            logprobs.add(part.prompt_token_ids or (), part.prompt_logprobs or (), part.prompt_top_logprobs or ())
            logprobs.offset = len(shown)
        logprobs.add(part.token_ids, part.logprobs or (), part.top_logprobs or ())
        return {"text": shown + part.text, "logprobs": logprobs.take()}

    def _usage(self) -> Json:
        prompt_tokens, cached_tokens = map(sum, zip(*self._prompts.values(), strict=True))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }


def event_of(body: Json) -> str:
    return f"data: {encode(body)}\n\n"
