"""List, verify or clear a bundle or the cache, or test the plans on this GPU."""

import argparse
from pathlib import Path

from cutlass_plans import PlanError
from cutlass_plans.runtime import cache_folder, clear, items


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="{list,verify,clear,selftest}")
    for name, action, summary in (
        ("list", _list, "show each binary's target, size, registers and shared memory"),
        ("verify", _verify, "compare each binary with its checksum"),
        ("clear", _clear, "remove mirgemm's files from the folder, and no others"),
    ):
        command = actions.add_parser(name, help=summary, description=summary)
        command.add_argument("folder", nargs="?", metavar="DIR", help="a bundle or a cache (default: the cache)")
        command.set_defaults(action=action)
    summary = "check every kind of plan against its reference on this GPU"
    command = actions.add_parser("selftest", help=summary, description=summary)
    command.add_argument("--device", default="cuda", help="the GPU, such as cuda:1")
    command.set_defaults(action=_selftest)


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _folder(args: argparse.Namespace) -> Path:
    if args.folder is None:
        return cache_folder()
    folder = Path(args.folder).expanduser()
    if not args.folder or not folder.is_dir():
        raise PlanError(f"{args.folder!r} is not a folder; expected a bundle or a cache")
    return folder


def _list(args: argparse.Namespace) -> None:
    folder, count, total = _folder(args), 0, 0
    print(f"{'target':8} {'KB':>6} {'registers':>9} {'shared KB':>9}  kernel")
    for arch, name, binary, fault in items(folder):
        if binary is None:
            print(f"{arch:8} {'':26}  {name}: {fault}")
            continue
        shared = f"{binary.shared_bytes / 1024:.1f}" if binary.threads else "-"  # a library keeps it to itself
        print(f"{arch:8} {len(binary.image) / 1024:6.0f} {binary.registers:9} {shared:>9}  {name}")
        count, total = count + 1, total + len(binary.image)
    print(f"{count} binaries, {total / 1e6:.1f} MB, in {folder}")


def _verify(args: argparse.Namespace) -> None:
    folder = _folder(args)
    faults = [item.fault for item in items(folder)]
    if not faults and args.folder is not None:
        raise PlanError(f"{folder} holds no binaries; expected a bundle or a cache")
    if found := [f"  {fault}" for fault in faults if fault]:
        remedy = "A cache recompiles them. For a bundle, run the `mirgemm precompile` command that made it again."
        raise PlanError(
            "\n".join([f"{len(found)} of {len(faults)} binaries in {folder} are unusable:", *found, remedy])
        )
    print(f"All {len(faults)} binaries in {folder} match their checksums.")


def _clear(args: argparse.Namespace) -> None:
    folder = _folder(args)
    print(f"Removed {clear(folder) / 1e6:.1f} MB from {folder}")


def _selftest(args: argparse.Namespace) -> None:
    from cutlass_plans.gemm import selftest

    failed = count = 0
    for result in selftest(args.device):
        print(result, flush=True)
        failed, count = failed + (not result.passed), count + 1
    if failed:
        raise PlanError(f"{failed} of {count} checks failed. Please report the lines above, with the GPU's name.")
    print(f"All {count} checks passed.")
