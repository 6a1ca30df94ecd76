"""Write a BF16 checkpoint in 4 bits or FP8, as a compressed-tensors checkpoint with its tokenizer."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder, or a Hugging Face id")
    parser.add_argument("--format", required=True, type=str.lower, choices=("nvfp4", "mxfp4", "int4", "fp8"))
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--ignore", nargs="+", action="extend", default=[], metavar="PATTERN",
        help="layers to leave in BF16: names, globs or re:REGEX, such as linear_attn or 'layers.0.*'",
    )  # fmt: skip
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint that is in DIR")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--device", default="auto", help="where to compute: auto, cpu, cuda, cuda:1")
    parser.add_argument("--no-search", action="store_true", help="take each block's scale from its maximum alone")


def run(args: argparse.Namespace) -> None:
    import torch

    from mirgemm.model.checkpoint import Checkpoint
    from mirgemm.model.export import check_destination, export

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    device = devices[0] if args.device.lower() == "auto" else args.device.lower()
    if device not in devices:
        raise ValueError(f"--device is {args.device!r}; expected one of auto, {', '.join(devices)}")
    out = Path(args.out).expanduser().resolve()
    check_destination(out, args.overwrite)  # before any download
    checkpoint = Checkpoint.open(args.model, args.revision)
    size = export(
        checkpoint,
        args.format,
        out,
        device=device,
        search=not args.no_search,
        overwrite=args.overwrite,
        ignore=args.ignore,
    )
    print(f"Wrote {args.model} in {args.format} to {args.out}: {size / 2**20:,.1f} MiB of weights.")
