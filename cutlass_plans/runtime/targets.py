"""The GPUs that kernels are compiled for, and what each can do."""

import warnings
from functools import cache
from typing import Literal, NamedTuple

REGISTERS_PER_BLOCK = 65536


class Target(NamedTuple):
    cards: str
    capability: tuple[int, int]
    multiprocessors: int  # of the largest card, for selection with no GPU at hand
    shared_bytes: int  # the most that one block can have
    has_wgmma: bool = False
    fp4_instruction: Literal["tcgen05", "mma.sync"] | None = None  # that multiplies FP4 by FP4
    has_been_run: bool = False


TARGETS = {
    "sm_90a": Target("H100, H200", (9, 0), 132, 227 << 10, has_wgmma=True, has_been_run=True),
    "sm_100a": Target("B200", (10, 0), 148, 227 << 10, fp4_instruction="tcgen05"),
    "sm_103a": Target("B300", (10, 3), 160, 227 << 10, fp4_instruction="tcgen05"),
    "sm_120a": Target("RTX 50 series, RTX PRO 6000", (12, 0), 188, 99 << 10, fp4_instruction="mma.sync"),
    "sm_121a": Target("DGX Spark", (12, 1), 48, 99 << 10, fp4_instruction="mma.sync"),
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
            f"mirgemm's kernels for {arch} ({TARGETS[arch].cards}) have been compiled and inspected, but never run by "
            "its authors. `mirgemm plans selftest` checks them on this GPU.",
            stacklevel=2,
        )
