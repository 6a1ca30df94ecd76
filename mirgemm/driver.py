"""What `LLM` and `AsyncLLM` share: loading a model, starting its engine, and checking their callers' arguments."""

import os
import reprlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cutlass_plans.gemm import try_gemms
from cutlass_plans.runtime import Kernel, active_bundle, using_bundle, warn_if_never_run
from cutlass_plans.runtime.launch import device_arch, preload
from mirgemm import spellings
from mirgemm.answer import Answer
from mirgemm.binaries import kernels_of, precompile_flags, try_operations
from mirgemm.devices import choose_device, explaining_memory
from mirgemm.engine.capacity import Limits, Reserve, size_capacity
from mirgemm.engine.core import Core
from mirgemm.engine.speculation.spec import SpeculationSpec
from mirgemm.engine.thread import Engine
from mirgemm.engine.worker import Worker
from mirgemm.frontend import Frontend
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.choices import checked_choice
from mirgemm.model.drafters import load_drafter
from mirgemm.model.loading import Options, load_live, resolve
from mirgemm.rollouts import Rollouts
from mirgemm.sampling_params import SamplingParams, is_integer
from mirgemm.speculative_config import SpeculativeConfig
from mirgemm.stats import Stats
from mirgemm.text.chat import Chat
from mirgemm.text.messages import Conversation

Params = SamplingParams | Sequence[SamplingParams] | None
_LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")


class Driver:
    """Its GPU memory is freed by `close`, at the end of a `with` block, or with the last reference to it."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        *,
        device: str | torch.device = "auto",
        quantize: str | None = None,
        activations: str = "auto",
        kv_cache_dtype: str = "auto",
        deterministic: bool = False,
        max_model_len: int | None = None,
        max_num_seqs: int = Limits.max_num_seqs,
        max_num_batched_tokens: int = Limits.max_num_batched_tokens,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float = Limits.gpu_memory_utilization,
        enable_prefix_caching: bool | None = True,
        plans: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        enforce_eager: bool = False,
        logprobs_mode: str = "raw_logprobs",
        speculative_config: Mapping[str, Any] | None = None,
        **vllm_arguments: Any,
    ) -> None:
        quantization = vllm_arguments.pop("quantization", None)
        spellings.check_model_arguments(vllm_arguments)
        options = Options(quantize, activations, deterministic, kv_cache_dtype)
        limits = Limits(max_model_len, max_num_seqs, max_num_batched_tokens, kv_cache_tokens, gpu_memory_utilization)
        seed, speculative = SamplingParams(seed=seed).seed, SpeculativeConfig.parse(speculative_config)
        processed = checked_choice("logprobs_mode", logprobs_mode, _LOGPROBS_MODES) == "processed_logprobs"
        self.device = choose_device(device)
        arch = device_arch(self.device) if self.device.type == "cuda" else None
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model, revision)
        options = replace(options, quantize=spellings.quantize_of(quantization, options.quantize, checkpoint))
        limits.check_fits(checkpoint.description)
        binaries = partial(
            using_bundle, plans, checkpoint.name, precompile_flags(options, revision, speculative_config)
        )
        if arch:
            warn_if_never_run(arch)

        with binaries(), _plain_torch(self.device):
            spec = resolve(checkpoint, options, arch)
            speculation = SpeculationSpec.resolve(speculative, spec, weights=True) if speculative else None
            kernels = kernels_of(spec, arch, speculation) if arch else []
            compiled = _start_preloading(kernels, self.device)
            self._frontend = Frontend(checkpoint, seed)
            decoder, weights = load_live(spec, self.device)
            with explaining_memory(self.device, "the drafter", "Give speculative_config a quantization."):
                drafter = (
                    load_drafter(speculation.drafter, decoder.device) if speculation and speculation.drafter else None
                )
            self.weight_bytes = decoder.weight_bytes + (speculation.weight_bytes if speculation else 0)
            # The process's peak so far, before the KV cache takes the rest.
            self.peak_loading_bytes = torch.cuda.max_memory_allocated(self.device) if arch else None
            compiled()
            try_operations(kernels, decoder, bool(speculation), drafter)
            groups = decoder.page_groups + (drafter.page_groups if drafter else ())
            reserve = speculation.reserve if speculation else Reserve()
            capacity = size_capacity(limits, decoder.description, groups, self.weight_bytes, self.device, reserve)
            with explaining_memory(self.device, "the KV cache", "Lower kv_cache_tokens or gpu_memory_utilization."):
                worker = Worker(decoder, capacity, not enforce_eager, processed, drafter, bool(speculation))

        launching = partial(_launching, self.device, binaries)
        caching = enable_prefix_caching is None or enable_prefix_caching  # None is vLLM's default, which is on
        self._engine = Engine(partial(Core, worker, capacity, caching, launching, speculation))
        self._rollouts = Rollouts(self._engine, decoder, weights, binaries)
        weakref.finalize(self, self._engine.close).atexit = False
        self.name, self.formats = checkpoint.name, decoder.formats
        self.max_model_len = self._frontend.context = capacity.context
        self.max_num_seqs = capacity.sequences
        self.bos_token_id, self.eos_token_id = self._frontend.bos_id, self._frontend.eos_id
        self.has_tokenizer = self._frontend.tokenizer is not None
        self.has_chat_template = self._frontend.template is not None

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    @property
    def error(self) -> Exception | None:
        """What every call now raises, once the engine has been closed or has failed for good."""
        return self._engine.error

    @property
    def is_sleeping(self) -> bool:
        return bool(self._rollouts.asleep)

    def get_default_sampling_params(self, **fields: Any) -> SamplingParams:
        """The checkpoint's policy, with these fields set. If they say how to draw, none of its policy is kept."""
        return self._frontend.params(fields)

    def render_chat(self, conversation: Conversation, **chat: Any) -> str:
        """The prompt that `chat` makes of a conversation, with the same arguments."""
        return self._frontend.render(conversation, Chat(**chat))[0]

    def get_chat_template(self) -> str | None:
        """The Jinja source of the checkpoint's default template."""
        return self._frontend.template.sources.get("default") if self._frontend.template else None

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes:
        """What one token adds to a text, in UTF-8. That may be part of a character."""
        tokenizer = self._frontend.tokenizer_for("token_bytes")
        return b"" if skip_special_tokens and token_id in tokenizer.specials else tokenizer.bytes_of(token_id)

    def close(self) -> None:
        """Calls that are under way end with an error."""
        self._engine.close()
        self._rollouts.close()

    def _prepare(self, item: Any, params: SamplingParams | None, chat: Chat | None, streamed: bool) -> Answer:
        """`item` is a conversation if `chat` is given, and else a prompt."""
        if params is not None and not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams, not {reprlib.repr(params)}.")
        params = params or self._frontend.default_params
        if chat is None:
            return self._frontend.answer(spellings.plain_prompt(item), params, streamed)
        return self._frontend.chat_answer(item, params, chat, streamed)

    def _prepare_stream(self, item: Any, params: SamplingParams | None, chat: Chat) -> Answer:
        (policy,) = _policies(params, 1)
        if _is_conversation(item):
            return self._prepare(item, policy, chat, streamed=True)
        if chat != Chat(chat.tools, chat.chat_template_kwargs):  # these two have always been left unused by a prompt
            raise ValueError("tool_choice and the arguments for a chat template need a conversation, not a prompt.")
        return self._prepare(item, policy, None, streamed=True)

    def _prepare_all(self, given: Any, params: Params, chat: Chat | None) -> list[Answer]:
        """For one prompt or conversation, or a list of them."""
        if chat is None:
            items = [given] if isinstance(given, str | Mapping) else _listed(given, "prompts")
            items = [items] if items and is_integer(items[0]) else items
        else:
            items = _listed(given, "conversations")
            items = [items] if _is_conversation(items) else items
        answers: list[Answer] = []
        for item, policy in zip(items, _policies(params, len(items)), strict=True):
            try:
                answers.append(self._prepare(item, policy, chat, streamed=False))
            except ValueError as error:
                if len(items) > 1:
                    error.args = (f"At index {len(answers)}: {error}",)
                raise
        return answers


@contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    """Loading runs on the caller's thread, but not under the caller's modes."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _launching(device: torch.device, binaries: Callable[[], Any]) -> Iterator[None]:
    remedy = "Lower gpu_memory_utilization, kv_cache_tokens or max_num_batched_tokens."
    with explaining_memory(device, "a step", remedy), binaries():
        yield


def _start_preloading(kernels: list[Kernel], device: torch.device) -> Callable[[], None]:
    """Returns what waits for the binaries. They are compiled, and GEMMs are tried, while the weights load."""

    def prepare() -> None:
        if not bundle:
            preload(kernels)
        try_gemms(kernels, device.index)

    if bundle := active_bundle():
        preload(kernels)  # a bundle that is damaged should not cost the time of loading
    pool = ThreadPoolExecutor(1)
    future = pool.submit(copy_context().run, prepare)
    pool.shutdown(wait=False)
    return future.result


def _policies(params: Params, count: int) -> Sequence[SamplingParams | None]:
    if params is None or isinstance(params, SamplingParams):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise ValueError(f"params must be a SamplingParams or a list of them, not {reprlib.repr(params)}.")
    if len(params) != count:
        raise ValueError(f"params has {len(params)} policies for {count} prompts; expected one, or one a prompt.")
    return params


def _listed(items: Any, name: str) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise ValueError(f"{name} must be a list, not {reprlib.repr(items)}.")
    return list(items)


def _is_conversation(item: object) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping)
