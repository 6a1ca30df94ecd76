"""vLLM's spellings. Each is another name of ours, or changes nothing here, or is refused by name."""

import reprlib
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from cutlass_plans.weights import QUANTIZABLE
from mirgemm.model.checkpoint import Checkpoint

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_EITHER = (None, True, False)

# For each argument, the values that describe what mirgemm does anyway.
_OF_THE_MODEL: dict[str, tuple[object, ...]] = {
    "dtype": ("auto", "bfloat16", torch.bfloat16),
    "calculate_kv_scales": (False,),
    "tensor_parallel_size": (1,),
    "pipeline_parallel_size": (1,),
    "data_parallel_size": (1,),
    "trust_remote_code": _EITHER,  # a checkpoint's code is never run, nor needed
    "disable_log_stats": _EITHER,
    "disable_custom_all_reduce": _EITHER,
    "enable_sleep_mode": _EITHER,  # an LLM can always sleep
    "enable_chunked_prefill": (None, True),
    "enable_lora": (None, False),
    "tokenizer": (None,),
    "tokenizer_mode": ("auto",),
    "tokenizer_revision": (None,),
    "skip_tokenizer_init": (False,),
    "load_format": ("auto", "safetensors"),
    "generation_config": ("auto",),
    "hf_overrides": (None, {}),
    "download_dir": (None,),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "block_size": (None, 16),
    "swap_space": (0,),
    "cpu_offload_gb": (0,),
}
_OF_A_CALL: dict[str, tuple[object, ...]] = {
    "lora_request": (None,),
    "priority": (None,),
    "tokenization_kwargs": (None, {}),
    "mm_processor_kwargs": (None, {}),
    "chat_template_content_format": ("auto", "string"),
}


def check_model_arguments(given: Mapping[str, Any]) -> None:
    """For what `LLM` was given beside its own arguments and `quantization`."""
    for name, value in given.items():
        if name not in _OF_THE_MODEL:
            raise TypeError(f"LLM got an unexpected keyword argument {name!r}.")
        _check(name, value, _OF_THE_MODEL[name])


def quantize_of(quantization: str | None, quantize: str | None, checkpoint: Checkpoint) -> str | None:
    """vLLM's `quantization` is a format to quantize to, or it repeats how the checkpoint is quantized."""
    if quantization is None:
        return quantize
    if quantize is not None:
        raise ValueError("Give quantize or quantization, not both.")
    stored = (checkpoint.json("config.json").get("quantization_config") or {}).get("quant_method")
    stored = stored or ("modelopt" if checkpoint.json("hf_quant_config.json") else None)
    method = str(quantization).lower().replace("_", "-").removesuffix("-marlin").removesuffix("-fp4")
    if method == str(stored).lower():
        return None
    if stored is None and method in QUANTIZABLE:
        return method
    expected = repr(stored) if stored else f"one of {', '.join(QUANTIZABLE)}"
    raise ValueError(f"quantization is {quantization!r}; for {checkpoint.name}, expected {expected} or None.")


def also_spelled(**ours: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Lets a method take vLLM's keywords. Each argument here is one of them, with our name as its value."""

    def decorate(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(method)
        def translated(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            for name in keywords.keys() & _OF_A_CALL.keys():
                _check(name, keywords.pop(name), _OF_A_CALL[name])
            for name in keywords.keys() & ours.keys():
                if ours[name] in keywords:
                    raise TypeError(f"Give {ours[name]} or {name}, not both.")
                keywords[ours[name]] = keywords.pop(name)
            return method(*arguments, **keywords)

        return translated

    return decorate


def plain_prompt(prompt: Any) -> Any:
    """The text or token ids in vLLM's `{"prompt": ...}` or `{"prompt_token_ids": ...}`. Anything else is unchanged."""
    if not isinstance(prompt, Mapping):
        return prompt
    if len(prompt) != 1 or not prompt.keys() & {"prompt", "prompt_token_ids"}:
        raise ValueError(f"A prompt as a dict must have prompt or prompt_token_ids, not {reprlib.repr(list(prompt))}.")
    return next(iter(prompt.values()))


def _check(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        expected = " or ".join(map(repr, allowed))
        raise ValueError(f"{name} is {reprlib.repr(value)}, which mirgemm cannot honour; expected {expected}.")
