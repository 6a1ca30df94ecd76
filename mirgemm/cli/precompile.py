"""Build a bundle of every binary that a model can reach. It needs no GPU or weights, and adds what is missing."""

import argparse
import sys

from cutlass_plans.runtime import TARGETS, parse_arch
from mirgemm.cli.arguments import add_model_arguments, model_options, positive_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--arch", nargs="+", action="extend", required=True, help=f"one or more of {', '.join(TARGETS)}"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the bundle, new or to add to")
    parser.add_argument("--jobs", type=positive_integer, metavar="N", help="compilers at once (default: one a core)")


def run(args: argparse.Namespace) -> None:
    from cutlass_plans.runtime import write_bundle
    from mirgemm.binaries import all_kernels
    from mirgemm.model.checkpoint import Checkpoint
    from mirgemm.speculative_config import SpeculativeConfig

    if not args.out:
        raise ValueError("--out is empty; expected a folder")
    archs = list(dict.fromkeys(parse_arch(name) for names in args.arch for name in names.split(",")))
    checkpoint, options = Checkpoint.open(args.model, args.revision, weights=False), model_options(args)
    speculative = SpeculativeConfig.parse(args.speculative_config)
    kernels = [kernel for arch in archs for kernel in all_kernels(checkpoint, options, arch, speculative)]
    added = write_bundle(kernels, args.out, args.jobs)
    print(f"{args.out} has the {len(kernels)} binaries of {args.model} for {', '.join(archs)}; {len(added)} are new.")
    if untried := [arch for arch in archs if not TARGETS[arch].has_been_run]:
        print(
            f"Kernels for {' and '.join(untried)} have been compiled and inspected, but never run by their authors. "
            "`mirgemm plans selftest` checks them on such a GPU.",
            file=sys.stderr,
        )
