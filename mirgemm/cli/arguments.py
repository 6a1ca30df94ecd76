"""Flags that several subcommands share."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mirgemm.model.loading import Options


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
        choices=("auto", "bf16", "fp4"),
        default="auto",
        help="auto is fp4 only for a W4A4 checkpoint on Blackwell",
    )
    parser.add_argument("--deterministic", action="store_true", help="give a request the same bits in any batch")


def model_options(args: argparse.Namespace) -> "Options":
    from mirgemm.model.loading import Options

    return Options(quantize=args.quantize, activations=args.activations, deterministic=args.deterministic)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)
