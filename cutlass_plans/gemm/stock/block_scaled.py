"""CUTLASS's block-scaled kernels, which multiply FP4 by FP4, and their cost. Compiled and inspected, but never run."""

from typing import NamedTuple

from ...runtime.kernel import Kernel
from ...runtime.targets import TARGETS
from ...weights.encoding import ceil_div, round_up
from ...weights.formats import FP4_GROUP
from ...weights.packing import Form
from ..spec import Spec
from .epilogue import SeparateEpilogue
from .kernel import StockKernel


class _Family(NamedTuple):
    tiles: tuple[tuple[tuple[int, int, int], int], ...]  # each with its cluster; the first serves `deterministic`
    multiplications_per_clock: int  # of one multiprocessor, from NVIDIA's dense FP4 rates


# By the instruction that multiplies FP4.
_FAMILIES: dict[str | None, _Family] = {
    "tcgen05": _Family((((128, 128, 256), 1), ((128, 64, 256), 1), ((128, 128, 256), 2)), 16384),
    "mma.sync": _Family((((128, 128, 256), 1), ((128, 128, 128), 1)), 2048),
}
_ELEMENTS_PER_CLOCK = 114  # that one multiprocessor gets from L2: 64 bytes, at 4.5 bits each
_CLOCKS_PER_US = 1800


def fits_fp4_cores(form: Form, arch: str) -> bool:
    """Whether a weight of this form may be packed block-scaled. TMA needs whole 16 bytes in every operand's rows."""
    aligned = form.in_features % 32 == 0 and form.out_features % 8 == 0
    return (
        TARGETS[arch].fp4_instruction in _FAMILIES
        and form.encoding.format in FP4_GROUP
        and not form.encoding.for_fp8
        and not form.experts
        and aligned
    )


def gemms(form: Form, arch: str, deterministic: bool = False) -> list[StockKernel]:
    if not fits_fp4_cores(form, arch):
        return []
    tiles = _FAMILIES[TARGETS[arch].fp4_instruction].tiles[: 1 if deterministic else None]
    return [StockKernel(form.encoding.format, arch, tile, cluster) for tile, cluster in tiles]


def kernels(form: Form, arch: str, deterministic: bool = False) -> list[Kernel]:
    """Every binary that a plan with this block-scaled weight can launch."""
    return [*gemms(form, arch, deterministic), *SeparateEpilogue.kernels(form, arch)]


def predict(spec: Spec, kernel: StockKernel, multiprocessors: int) -> float:
    """Microseconds: waves of blocks, each of which loads and then multiplies its tile. No card has checked it."""
    tokens, rows, _ = kernel.tile
    blocks = round_up(ceil_div(spec.tokens, tokens), kernel.cluster) * ceil_div(spec.form.rows, rows)
    loading = (tokens + rows / kernel.cluster) / _ELEMENTS_PER_CLOCK
    multiplying = tokens * rows / _FAMILIES[TARGETS[kernel.arch].fp4_instruction].multiplications_per_clock
    return ceil_div(blocks, multiprocessors) * spec.form.in_features * (loading + multiplying) / _CLOCKS_PER_US
