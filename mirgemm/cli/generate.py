"""Answer prompts on standard output, or a file of them into another file."""

import argparse
import sys
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from mirgemm.cli.arguments import (
    add_engine_arguments,
    add_model_arguments,
    add_optional_flags,
    given,
    json_object,
    llm_options,
    positive_integer,
)
from mirgemm.sampling_params import GRAMMARS, SamplingParams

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
    "choice": {"action": "append", "metavar": "TEXT", "help": "answer with one of these; give it once for each"},
}
# A job goes on only with the same values of these. Limits of memory and batch size are no part of what is asked.
_SETTINGS = "quantize", "activations", "kv_cache_dtype", "deterministic", "max_model_len", "logprobs_mode"
_COLUMNS, _SCORES = ("text", "reasoning", "finish_reason", "error"), ("token_ids", "logprobs", "top_logprobs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompts", nargs="*", default=[], metavar="PROMPT", help="default: standard input")
    parser.add_argument("--no-chat", action="store_true", help="continue each PROMPT or row, without the chat template")
    parser.add_argument("--chat-template-kwargs", type=json_object, default={}, metavar="JSON")
    files = parser.add_argument_group("batch files", "Run the same command again to go on after a stop.")
    add = files.add_argument
    add("--input", type=Path, metavar="FILE", help="JSON Lines, in our format or OpenAI's; or .csv, .tsv or .parquet")
    add("--output", type=Path, metavar="FILE", help="JSON Lines; for a table also .csv, .tsv or .parquet")
    add("--prompt-column", metavar="NAME", help="of a table (default: prompt or messages)")
    add("--output-prefix", default="output_", metavar="TEXT", help="of the columns that it gains (default: output_)")
    add("--retry-errors", action="store_true", help="do the failed lines again, which may have been mended")
    add("--replicas", type=positive_integer, metavar="N", help="engines on Ray, one for each GPU")
    policy = "Without --temperature, --top-k, --top-p or --min-p, the checkpoint's generation_config.json decides."
    add_optional_flags(parser, "sampling", policy, _SAMPLING)
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    sampling = given(args, _SAMPLING)
    params = SamplingParams(**sampling)  # refuses a bad value before the model is loaded
    needs_files = args.replicas or args.prompt_column or args.retry_errors
    if bool(args.input) != bool(args.output) or (needs_files and not args.input):
        raise ValueError(
            "--input and --output go together, and --replicas, --prompt-column or --retry-errors need them."
        )
    if args.input and args.prompts:
        raise ValueError("Give prompts or --input, not both.")
    prompts = [] if args.input else args.prompts or [_piped_prompt()]
    if "" in prompts:
        raise ValueError("The prompt is empty.")
    _check_grammar_flags(params)
    options = llm_options(args)
    if args.input:
        return _answer_file(args, sampling, options)

    from mirgemm.llm import LLM

    with LLM(args.model, **options) as llm:
        _answer_prompts(llm, prompts, sampling, args)


def _check_grammar_flags(params: SamplingParams) -> None:
    """Before the model is loaded. In a file, a bad flag would fail every line, and a retry cannot change it."""
    from mirgemm.text.constraint import check_grammar

    check_grammar(**{name: getattr(params, name) for name in GRAMMARS})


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
    _report(llm, tokens, perf_counter() - began)


def _answer_file(args: argparse.Namespace, sampling: dict[str, Any], options: dict[str, Any]) -> None:
    from tqdm import tqdm

    from mirgemm.batch.answerer import answer_tasks
    from mirgemm.batch.output import open_output
    from mirgemm.batch.source import Source
    from mirgemm.batch.state import State, model_digest
    from mirgemm.batch.task import Defaults
    from mirgemm.llm import LLM

    source = Source(args.input, args.prompt_column)
    settings = {name: options[name] for name in _SETTINGS if name in options}
    settings |= sampling | {"chat_template_kwargs": args.chat_template_kwargs}
    if source.table:
        settings |= {"no_chat": args.no_chat, "output_prefix": args.output_prefix}
    job = State(datetime.now().replace(microsecond=0), source.digest, model_digest(args.model, args.revision), settings)
    columns = {name: args.output_prefix + name for name in _COLUMNS + _SCORES * ("logprobs" in sampling)}
    with open_output(args.output, source, job, args.retry_errors, columns) as output, ExitStack() as stack:
        if count := source.count - output.done:
            defaults = Defaults(sampling, args.chat_template_kwargs, output.began, args.model, not args.no_chat)
            tasks, llm = (source.task(line, defaults) for line in output.missing()), None
            if args.replicas:
                from mirgemm.integrations.ray_replicas import answer_on_replicas

                results = answer_on_replicas(tasks, count, args.replicas, args.model, options)
            else:
                results = answer_tasks(llm := stack.enter_context(LLM(args.model, **options)), tasks)
            began, tokens = perf_counter(), 0
            with closing(results):
                for result in tqdm(results, "Generating", source.count, initial=output.done, unit="request"):
                    output.add(result)
                    tokens += result.tokens
            _report(llm or f"{args.replicas} replicas", tokens, perf_counter() - began)
        output.finish()
    unit, advice = "rows" if source.table else "lines", " Mend them, and add --retry-errors." * bool(output.errors)
    print(f"{args.output} has all {output.done} {unit}; {output.errors} are errors.{advice}", file=sys.stderr)


def _report(engines: "LLM | str", tokens: int, seconds: float) -> None:
    name, speculation = engines if isinstance(engines, str) else _describe(engines), ""
    if not isinstance(engines, str) and (stats := engines.stats).drafted_tokens:
        speculation = f", {stats.accepted_tokens / stats.drafted_tokens:.0%} of {stats.drafted_tokens} drafts accepted"
    print(f"{name}: {tokens} tokens, {tokens / seconds:.1f} tokens/s{speculation}", file=sys.stderr)


def _describe(llm: "LLM") -> str:
    import torch

    name = f" ({torch.cuda.get_device_name(llm.device)})" if llm.device.type == "cuda" else ""
    return f"{llm.device}{name}, {llm.formats}"


def _piped_prompt() -> str:
    if sys.stdin.isatty() or not (prompt := sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")):
        raise ValueError("Give a prompt, as an argument or on standard input, or --input and --output.")
    return prompt
