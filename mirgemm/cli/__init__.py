"""The `mirgemm` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from cutlass_plans import PlanError
from mirgemm.model.errors import CheckpointError

_COMMANDS = {
    "generate": "answer prompts, or a file of them",
    "serve": "answer OpenAI's API over HTTP",
    "check": "tell, with no GPU, whether a model loads, in how much memory and on which plans",
    "quantize": "write a BF16 checkpoint in 4 bits or FP8",
    "precompile": "build, with no GPU, a bundle of all the binaries that a model needs",
    "plans": "list, verify or clear a bundle or the cache, or test the plans on this GPU",
}
# Flags of `generate`, with the shortest abbreviation that each had before a newer flag began with the same letters.
_ABBREVIATED = {
    "--output": "--o",
    "--chat-template-kwargs": "--c",
    "--presence-penalty": "--pr",
    "--min-p": "--mi",
    "--logprobs": "--l",
    "--enable-prefix-caching": "--e",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    name = _top_parser().parse_args(argv[:1]).command
    command = import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(f"mirgemm {name}", description=command.__doc__)
    command.add_arguments(parser)
    # Prompts may stand before or after the options.
    args = parser.parse_intermixed_args(_spelled_out(argv[1:])) if name == "generate" else parser.parse_args(argv[1:])
    try:
        command.run(args)
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except (CheckpointError, PlanError, ValueError, OSError, ImportError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _spelled_out(words: Sequence[str]) -> list[str]:
    def whole(word: str) -> str:
        name, equals, value = word.partition("=")
        flags = (flag for flag, shortest in _ABBREVIATED.items() if flag.startswith(name) and name.startswith(shortest))
        return next(flags, name) + equals + value

    end = words.index("--") if "--" in words else len(words)
    return [*map(whole, words[:end]), *words[end:]]


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print("mirgemm", metadata.version("mirgemm"))
        parser.exit()


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mirgemm", description="4-bit, FP8 and BF16 language models on NVIDIA GPUs.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
