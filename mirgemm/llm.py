"""A model, loaded and ready to generate."""

import os
import reprlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from cutlass_plans.runtime import Kernel, active_bundle, using_bundle, warn_if_never_run
from cutlass_plans.runtime.launch import device_arch, preload
from mirgemm.binaries import all_kernels, precompile_flags
from mirgemm.completion import Completion
from mirgemm.devices import choose_device, explaining_memory
from mirgemm.engine.capacity import Limits, size_capacity
from mirgemm.engine.core import Engine
from mirgemm.engine.request import Request
from mirgemm.frontend import Frontend, Prompt, completion_of
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.loading import Options, load_decoder
from mirgemm.sampling_params import SamplingParams, is_integer
from mirgemm.text.template import Conversation

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Runs a checkpoint, from a folder or a Hugging Face id, on one device. Any thread may call it.

    Its GPU memory is freed by `close`, at the end of a `with` block, or with the last reference to it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        *,
        device: str | torch.device = "auto",
        quantize: str | None = None,
        activations: str = "auto",
        deterministic: bool = False,
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int = 8192,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float = 0.9,
        enable_prefix_caching: bool = True,
        plans: str | os.PathLike[str] | None = None,
    ) -> None:
        options = Options(quantize=quantize, activations=activations, deterministic=deterministic)
        limits = Limits(max_model_len, max_num_seqs, max_num_batched_tokens, kv_cache_tokens, gpu_memory_utilization)
        self.device = choose_device(device)
        arch = device_arch(self.device) if self.device.type == "cuda" else None
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model, revision)
        limits.check_fits(checkpoint.description)
        binaries = partial(using_bundle, plans, checkpoint.name, precompile_flags(options, revision))
        if arch:
            warn_if_never_run(arch)

        with binaries(), torch.inference_mode(False):
            compiled = _start_preloading(all_kernels(checkpoint, options, arch) if arch else [])
            self._frontend = Frontend(checkpoint)
            decoder = load_decoder(checkpoint, options, self.device)
            self._peak_loading_bytes = torch.cuda.max_memory_allocated(self.device) if arch else 0  # for profiling
            compiled()
            capacity = size_capacity(
                limits, decoder.description, decoder.page_groups, decoder.weight_bytes, self.device
            )
            with explaining_memory(self.device, "the KV cache", "Lower kv_cache_tokens or gpu_memory_utilization."):
                self._engine = Engine(decoder, capacity, enable_prefix_caching, binaries=binaries)

        self.formats, self.weight_bytes = decoder.formats, decoder.weight_bytes
        self.max_model_len = self._frontend.context = capacity.context
        weakref.finalize(self, self._engine.close).atexit = False

    def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Completion]:
        """Continues each prompt: text, or a list of token ids. `params` is one policy for all, or one a prompt."""
        items = [prompts] if isinstance(prompts, str) else _listed(prompts, "prompts")
        return self._complete([items] if items and is_integer(items[0]) else items, params, self._frontend.request)

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Answers each conversation, a list of `{"role": ..., "content": ...}`, through the chat template."""
        items = _listed(conversations, "conversations")
        request = partial(self._frontend.chat_request, tools=tools, chat_template_kwargs=chat_template_kwargs)
        return self._complete([items] if _is_conversation(items) else items, params, request)

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """The text for one prompt or conversation, piece by piece. Dropping the iterator ends the request."""
        (policy,), frontend = self._policies(params, 1), self._frontend
        if _is_conversation(prompt):
            conversation = cast(Conversation, prompt)
            return self._stream(frontend.chat_request(conversation, policy, tools, chat_template_kwargs, streamed=True))
        return self._stream(frontend.request(cast(Prompt, prompt), policy, streamed=True))

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """float32 [tokens, vocabulary] on the model's device: what follows each token."""
        request = Request(self._frontend.checked(token_ids), 0, SamplingParams())
        remedy = "Lower gpu_memory_utilization, or ask `generate` for prompt_logprobs, which need little."
        with explaining_memory(self.device, f"the logits of {request.length} tokens", remedy):
            with torch.inference_mode(False):  # another thread may be the one to fill it
                out = torch.empty(request.length, self._frontend.vocab_size, dtype=torch.float32, device=self.device)
            request.keep_prompt_logits(out)
        self._run([request])
        return out

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _policies(self, params: Params, count: int) -> list[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            return [params or self._frontend.default_params] * count
        if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
            raise ValueError(f"params must be a SamplingParams or a list of them, not {reprlib.repr(params)}.")
        if len(params) != count:
            raise ValueError(f"params has {len(params)} policies for {count} prompts; expected one, or one a prompt.")
        return list(params)

    def _complete(
        self, items: list[Any], params: Params, new_request: Callable[[Any, SamplingParams], Request]
    ) -> list[Completion]:
        requests: list[Request] = []
        for item, policy in zip(items, self._policies(params, len(items)), strict=True):
            try:
                requests.append(new_request(item, policy))
            except ValueError as error:
                if len(items) > 1:
                    error.args = (f"At index {len(requests)}: {error}",)
                raise
        self._run(requests)
        return list(map(completion_of, requests))

    def _run(self, requests: list[Request]) -> None:
        with self._engine.serving(requests):
            for request in requests:
                while not request.finished:
                    self._engine.step()
                if request.error:
                    raise request.error

    def _stream(self, request: Request) -> Iterator[str]:
        with self._engine.serving([request]):
            yield from self._engine.pieces(request)


def _start_preloading(kernels: list[Kernel]) -> Callable[[], None]:
    """Returns what waits for the binaries. Compilers work beside the loading; a bundle's faults come before it."""
    if active_bundle():
        preload(kernels)
        return lambda: None
    pool = ThreadPoolExecutor(1)
    future = pool.submit(preload, kernels)
    pool.shutdown(wait=False)
    return future.result


def _listed(items: Any, name: str) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise ValueError(f"{name} must be a list, not {reprlib.repr(items)}.")
    return list(items)


def _is_conversation(item: object) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping)
