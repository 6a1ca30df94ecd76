"""A model, loaded and ready to generate."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from mirgemm.answer import Answer
from mirgemm.completion import Completion
from mirgemm.devices import explaining_memory
from mirgemm.driver import Driver, Params
from mirgemm.engine.request import Request
from mirgemm.frontend import Prompt
from mirgemm.progress import Progress
from mirgemm.rollouts import NamedTensors
from mirgemm.sampling_params import SamplingParams
from mirgemm.session import Session
from mirgemm.spellings import also_spelled
from mirgemm.text.chat import Chat
from mirgemm.text.messages import Conversation


class LLM(Driver):
    """Runs a checkpoint, from a folder or a Hugging Face id, on one device.

    Any number of threads may call it, and their requests are batched together. Its GPU memory is freed by `close`, at
    the end of a `with` block, or with the last reference to it.
    """

    @also_spelled(sampling_params="params")
    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None, *, use_tqdm: bool | None = None
    ) -> list[Completion]:
        """Continues each prompt: text, or a list of token ids. `params` is one policy for all, or one a prompt."""
        return self._complete(self._prepare_all(prompts, params, None), use_tqdm)

    @also_spelled(sampling_params="params", messages="conversations")
    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        use_tqdm: bool | None = None,
        **chat: Any,
    ) -> list[Completion]:
        """Answers each conversation, a list of `{"role": ..., "content": ...}`, through the chat template."""
        answers = self._prepare_all(conversations, params, Chat(tools, chat_template_kwargs, **chat))
        return self._complete(answers, use_tqdm)

    @also_spelled(sampling_params="params")
    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **chat: Any,
    ) -> Iterator[str]:
        """The text for one prompt or conversation, piece by piece. Dropping the iterator ends the request."""
        self._frontend.tokenizer_for("A stream")
        answer = self._prepare_stream(prompt, params, Chat(tools, chat_template_kwargs, **chat))
        if answer.request.params.n > 1:
            raise ValueError("A stream of text has one sample, so n must be 1. A session's deltas have an index.")
        if chat.get("tool_choice") not in (None, "none"):
            raise ValueError("A stream of text has no place for the calls of a tool_choice. A session's deltas have.")
        return self._pieces(answer)

    def session(self) -> Session:
        """For a caller that starts requests while others run, and reads each one's deltas, result or error."""
        return Session(self)

    def tokenize(self, prompt: str | Conversation, *, add_special_tokens: bool = True, **chat: Any) -> list[int]:
        """The token ids that `generate` makes of a text, or `chat` of a conversation, however many they are."""
        return self._frontend.tokenize(prompt, add_special_tokens, Chat(**chat))

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._frontend.detokenize(token_ids, skip_special_tokens)

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """float32 [tokens, vocabulary] on the model's device: what follows each token."""
        tokens = self._frontend.checked(token_ids)
        remedy = "Lower gpu_memory_utilization, or ask `generate` for prompt_logprobs, which need little."
        # The engine's thread fills the tensor, so it cannot be one of inference mode.
        with explaining_memory(self.device, f"the logits of {len(tokens)} tokens", remedy), torch.inference_mode(False):
            out = torch.empty(len(tokens), self._frontend.vocab_size, dtype=torch.float32, device=self.device)
        self._complete([Answer(Request(tokens, 0, SamplingParams(), prompt_logits=out))], use_tqdm=False)
        return out

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Takes any of the model's (name, tensor) pairs, quantizes them like the old ones, and writes them in place.

        Like the next three, it waits for earlier requests, and later ones wait for it. It empties the prefix cache.
        """
        self._rollouts.update_weights(named_tensors)

    def sleep(self, level: int = 1) -> None:
        """Gives the GPU's memory back. Level 1 moves the weights to the host; after level 2, all need an update."""
        self._rollouts.sleep(level)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Takes the memory again: all, or that of "weights" or "kv_cache"."""
        self._rollouts.wake_up(tags)

    def reset_prefix_cache(self) -> bool:
        self._rollouts.reset_prefix_cache()
        return True  # vLLM's may fail, so its callers look

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, answers: list[Answer], use_tqdm: bool | None) -> list[Completion]:
        results: dict[Answer, Completion] = {}
        with Progress(len(answers), use_tqdm) as progress, self.session() as session:
            session._add(answers)
            while session.unfinished:
                results |= {answer: answer.result() for answer in session.wait() if answer.done}
                progress.show(len(results))
        return [results[answer] for answer in answers]

    def _pieces(self, answer: Answer) -> Iterator[str]:
        with self.session() as session:
            session._add([answer])
            while session.wait():
                yield from (delta.text for delta in answer.deltas() if delta.text)
        if answer.error is not None:
            raise answer.error
