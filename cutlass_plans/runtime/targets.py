"""The GPUs that kernels are compiled for."""

import warnings
from functools import cache
from typing import NamedTuple

REGISTERS_PER_BLOCK = 65536


class Target(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int  # the most that one block can have
    has_been_run: bool


TARGETS = {
    "sm_90a": Target((9, 0), 227 * 1024, True),
    "sm_100a": Target((10, 0), 227 * 1024, False),
    "sm_120a": Target((12, 0), 99 * 1024, False),
}
ARCHS = {target.capability: arch for arch, target in TARGETS.items()}


def parse_arch(text: str) -> str:
    """The target's own name, from any of its usual spellings: sm_90a, SM90, 90 or 9.0."""
    digits = text.strip().lower().removeprefix("sm").lstrip("_").removesuffix("a").replace(".", "")
    if (arch := f"sm_{digits}a") not in TARGETS:
        raise ValueError(f"arch is {text!r}; expected one of {', '.join(TARGETS)}")
    return arch


@cache
def warn_if_never_run(arch: str) -> None:
    if not TARGETS[arch].has_been_run:
        warnings.warn(
            f"mirgemm's kernels for {arch} (Blackwell) have been compiled and inspected, but never run by its authors. "
            "`mirgemm plans selftest` checks them on this GPU.",
            stacklevel=2,
        )
