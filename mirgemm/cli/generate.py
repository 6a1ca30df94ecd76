"""Answer prompts on standard output, or a JSON Lines file of them into another file."""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from mirgemm.cli.arguments import (
    add_engine_arguments,
    add_model_arguments,
    add_optional_flags,
    given,
    llm_options,
    positive_integer,
)
from mirgemm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from mirgemm import LLM, Answer

_SAMPLING: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "metavar": "N", "help": "default: 1024"},
    "min_tokens": {"type": int, "metavar": "N", "help": "before which nothing stops it"},
    "temperature": {"type": float, "metavar": "T", "help": "0 is greedy"},
    "top_k": {"type": int, "metavar": "K"},
    "top_p": {"type": float, "metavar": "P"},
    "min_p": {"type": float, "metavar": "P"},
    "seed": {"type": int},
    "repetition_penalty": {"type": float, "metavar": "X"},
    "presence_penalty": {"type": float, "metavar": "X"},
    "frequency_penalty": {"type": float, "metavar": "X"},
    "stop": {"action": "append", "metavar": "TEXT", "help": "may be given several times"},
    "ignore_eos": {"action": "store_true"},
    "logprobs": {"type": int, "metavar": "N", "help": "in an output file: each token's, and those of the N likeliest"},
    "json_schema": {"metavar": "JSON", "help": "answer in JSON of this schema"},
    "regex": {"help": "answer in text that matches"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompts", nargs="*", default=[], metavar="PROMPT", help="default: standard input")
    parser.add_argument("--no-chat", action="store_true", help="continue each PROMPT, without the chat template")
    parser.add_argument("--chat-template-kwargs", type=_json_object, default={}, metavar="JSON")
    files = parser.add_argument_group("batch files", "Run the same command again to go on after a stop.")
    files.add_argument("--input", type=Path, metavar="IN.jsonl", help="a line has `prompt` or `messages`")
    files.add_argument("--output", type=Path, metavar="OUT.jsonl")
    files.add_argument("--replicas", type=positive_integer, metavar="N", help="engines on Ray, one for each GPU")
    policy = "Without --temperature, --top-k, --top-p or --min-p, the checkpoint's generation_config.json decides."
    add_optional_flags(parser, "sampling", policy, _SAMPLING)
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    sampling = given(args, _SAMPLING)
    SamplingParams(**sampling)  # refuses a bad value before the model is loaded
    if bool(args.input) != bool(args.output) or (args.replicas and not args.input):
        raise ValueError("--input and --output go together, and --replicas needs them.")
    if args.input and args.prompts:
        raise ValueError("Give prompts or --input, not both.")
    prompts = [] if args.input else args.prompts or [_piped_prompt()]
    if "" in prompts:
        raise ValueError("The prompt is empty.")
    options = llm_options(args)
    if args.input:
        return _answer_file(args, sampling, options)

    from mirgemm.llm import LLM

    with LLM(args.model, **options) as llm:
        _answer_prompts(llm, prompts, sampling, args)


def _answer_prompts(llm: "LLM", prompts: list[str], sampling: dict[str, Any], args: argparse.Namespace) -> None:
    params = llm.get_default_sampling_params(**sampling)
    with llm.session() as session:

        def start(prompt: str) -> "Answer":
            if args.no_chat or not llm.has_chat_template:
                return session.generate(prompt, params, streamed=True)
            conversation = [{"role": "user", "content": prompt}]
            return session.chat(conversation, params, streamed=True, chat_template_kwargs=args.chat_template_kwargs)

        began, tokens = perf_counter(), 0
        for index, answer in enumerate(list(map(start, prompts))):
            if index:
                print()
            while True:
                print("".join(delta.text for delta in answer.deltas()), end="", flush=True)
                if answer.done:
                    break
                session.wait()
            result = answer.result()
            tokens += len(result.token_ids)
            print(flush=True)
            if result.finish_reason == "length" and result.reasoning and not result.text:
                print("The model was still reasoning when it ran out of tokens. Raise --max-tokens.", file=sys.stderr)
    _report(_describe(llm), tokens, perf_counter() - began)


def _answer_file(args: argparse.Namespace, sampling: dict[str, Any], options: dict[str, Any]) -> None:
    from tqdm import tqdm

    from mirgemm.batch.lines import InputFile, answer_lines
    from mirgemm.batch.output import Job, OutputFile, model_digest
    from mirgemm.batch.records import Defaults
    from mirgemm.llm import LLM

    source = InputFile.scan(args.input)
    # Limits of memory and batch size may change between runs: they are no part of what is asked.
    settings = {name: options.get(name) for name in ("quantize", "activations", "deterministic", "max_model_len")}
    settings |= sampling | {"chat_template_kwargs": args.chat_template_kwargs}
    with OutputFile(args.output, Job(source.digest, model_digest(args.model, args.revision), settings)) as output:
        if output.lines < source.count:
            defaults = Defaults(sampling, {"now": output.began, **args.chat_template_kwargs})
            if args.replicas:
                from mirgemm.integrations.ray_data import answer_file

                engines = f"{args.replicas} replicas"
                results = answer_file(source, output.lines, defaults, args.replicas, args.model, options)
            else:
                llm = LLM(args.model, **options)
                engines, results = _describe(llm), answer_lines(llm, source.read(skip=output.lines), defaults)
            began, tokens = perf_counter(), 0
            with closing(results):
                for result in tqdm(results, "Generating", source.count, initial=output.lines, unit="line"):
                    output.write(result)
                    tokens += len(result.get("token_ids", ()))
            _report(engines, tokens, perf_counter() - began)
        print(f"{args.output} has all {output.lines} lines; {output.errors} are errors.", file=sys.stderr)


def _describe(llm: "LLM") -> str:
    import torch

    name = f" ({torch.cuda.get_device_name(llm.device)})" if llm.device.type == "cuda" else ""
    return f"{llm.device}{name}, {llm.formats}"


def _report(engines: str, tokens: int, seconds: float) -> None:
    print(f"{engines}: {tokens} tokens, {tokens / seconds:.1f} tokens/s", file=sys.stderr)


def _piped_prompt() -> str:
    if sys.stdin.isatty() or not (prompt := sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")):
        raise ValueError("Give a prompt, as an argument or on standard input, or --input and --output.")
    return prompt


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}") from None
