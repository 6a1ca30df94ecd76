"""The short check that a GEMM's binary must pass before its first use: see `runtime/trial.py`."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch

from ..runtime.kernel import Kernel
from ..runtime.trial import Failure, put_on_trial
from ..weights.encoding import Encoding, Gate
from ..weights.packing import Form
from .case import EXPERTS, TOLERANCE, Case
from .kernel import GemmKernel
from .plan import build_plan
from .selection import Card, Choice, choices_of
from .spec import Spec
from .stock.epilogue import try_epilogues
from .stock.kernel import StockKernel
from .tiles import Tile

_TOKENS = 264  # more than any tile has
_LONG_K = 4480  # more than the pipeline of a block with one tile holds, so that every stage is refilled


def try_gemms(kernels: Sequence[Kernel], device: int) -> None:
    """Raises a PlanError if one of the GEMMs among these kernels is wrong on the device."""
    gemms = [kernel for kernel in kernels if isinstance(kernel, GemmKernel | StockKernel)]
    put_on_trial(gemms, device, partial(_first_failure, device))
    try_epilogues(kernels, device)


def kernel_of(choice: Choice, spec: Spec, card: Card) -> Kernel:
    return GemmKernel(spec.form.encoding, choice.tile, card.arch) if isinstance(choice.tile, Tile) else choice.tile


def trials(kernel: GemmKernel | StockKernel, card: Card) -> list[tuple[Spec, Choice]]:
    """The kernel's launches: every epilogue that it has, each with K whole and split as far as it can be."""
    if isinstance(kernel, StockKernel):  # its grid cannot be narrowed, so this GEMM has more tiles than it has blocks
        form = Form(Encoding(kernel.format), 352, 128 * card.multiprocessors + 8, block_scaled=kernel.format != "bf16")
        spec = Spec(_TOKENS, form, accumulate=True, input_format=form.input_format)
        return [(spec, Choice(kernel, form.k_blocks, 1))]
    encoding, folds = kernel.encoding, kernel.tile.folds
    ragged_k = 19 * max(encoding.group, 32)
    shapes = (
        Spec(_TOKENS, Form(encoding, _LONG_K, 264), accumulate=True, deterministic=folds),
        Spec(_TOKENS, Form(encoding, 640, 104, Gate.clamped(2), EXPERTS), deterministic=folds),
        Spec(19, Form(encoding, ragged_k, 301), torch.float32, deterministic=folds),
    )
    specs = [spec._replace(input_format=kernel.tile.input_format) for spec in shapes]
    # On the small card a stream-K block has parts of several tiles, and on the real one a tile is in several blocks.
    found = ((spec, choices_of(kernel.tile, spec, card), choices_of(kernel.tile, spec, small(card))) for spec in specs)
    return [(spec, choice) for spec, real, few in found for choice in dict.fromkeys(real[:1] + few[:1] + few[-1:])]


def small(card: Card) -> Card:
    """A persistent grid on it takes several turns even at a small GEMM."""
    return Card(card.arch, 3)


def _first_failure(device: int, kernels: list[Kernel]) -> Failure | None:
    card = Card.of(device)
    for kernel in kernels:
        assert isinstance(kernel, GemmKernel | StockKernel)
        for spec, choice in trials(kernel, card):
            case = _case(spec._replace(deterministic=False), device)
            try:
                error = case.error(build_plan(spec, choice, device, small(card)))
            except torch.AcceleratorError as fault:
                return Failure(kernel.name, [kernel], str(fault).splitlines()[0])
            if not error <= TOLERANCE:
                how = f"its relative error for {spec} is {error:.2g}, where {TOLERANCE} is allowed"
                return Failure(kernel.name, [kernel], how)
    return None


@lru_cache(maxsize=6)
def _case(spec: Spec, device: int) -> Case:
    """The reference runs on the CPU: on the GPU, loading cuBLAS would take longer than all trials."""
    return Case(spec, "cpu", f"cuda:{device}")
