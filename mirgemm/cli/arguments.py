"""Flags that several subcommands share."""

import argparse
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mirgemm.model.loading import Options

_OPTIONS = "quantize", "activations", "kv_cache_dtype", "deterministic"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder, or a Hugging Face id")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=("nvfp4", "mxfp4", "int4", "fp8"),
        help="quantize a BF16 model while loading",
    )
    parser.add_argument(
        "--activations",
        type=str.lower,
        choices=("auto", "bf16", "fp8", "fp4"),
        default="auto",
        help="auto is fp4 only for a W4A4 checkpoint on Blackwell",
    )
    parser.add_argument(
        "--kv-cache-dtype",
        type=str.lower,
        choices=("auto", "bfloat16", "fp8", "fp8_e4m3"),
        default=argparse.SUPPRESS,
        help="auto is bfloat16; with fp8, twice the tokens fit",
    )
    parser.add_argument("--deterministic", action="store_true", help="give a request the same bits in any batch")
    parser.add_argument(
        "--speculative-config", type=json_object, metavar="JSON", help="""draft tokens, such as '{"method": "ngram"}'"""
    )


def model_options(args: argparse.Namespace) -> "Options":
    from mirgemm.model.loading import Options

    return Options(**given(args, _OPTIONS))


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}") from None


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "device": {"help": "auto, cpu, cuda or cuda:N"},
    "plans": {"metavar": "DIR", "help": "a bundle: nothing is compiled or written (default: $MIRGEMM_PLANS)"},
    "max_model_len": {"type": positive_integer, "metavar": "N", "help": "tokens of one prompt and its answer"},
    "max_num_seqs": {"type": positive_integer, "metavar": "N", "help": "sequences in one step"},
    "max_num_batched_tokens": {"type": positive_integer, "metavar": "N", "help": "tokens in one step"},
    "kv_cache_tokens": {"type": positive_integer, "metavar": "N", "help": "default: what the memory has room for"},
    "gpu_memory_utilization": {"type": float, "metavar": "SHARE", "help": "default: 0.9"},
    "enable_prefix_caching": {"action": argparse.BooleanOptionalAction, "help": "default: on"},
    "logprobs_mode": {"choices": ("raw_logprobs", "processed_logprobs"), "help": "processed: as they were sampled"},
    "enforce_eager": {"action": "store_true", "help": "launch every kernel from Python, with no CUDA graph"},
}


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add_optional_flags(parser, "engine", None, ENGINE_FLAGS)


def llm_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `LLM`, from the flags of `add_model_arguments` and `add_engine_arguments`."""
    return given(args, ["revision", *_OPTIONS, "speculative_config", *ENGINE_FLAGS])


def add_optional_flags(
    parser: argparse.ArgumentParser, title: str, description: str | None, flags: Mapping[str, Mapping[str, Any]]
) -> None:
    """Each flag is the argument of the same name. One that is not given is left to its default there."""
    group = parser.add_argument_group(title, description, argument_default=argparse.SUPPRESS)
    for name, keywords in flags.items():
        group.add_argument(f"--{name.replace('_', '-')}", **keywords)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if name in args}
