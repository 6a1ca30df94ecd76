"""Checks every kind of plan against its reference, on whatever GPU is present."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ..errors import PlanError
from ..runtime.launch import preload
from ..weights.encoding import ENCODINGS, FP8_ENCODINGS, Encoding, Gate
from ..weights.packing import Form
from .case import EXPERTS, TOLERANCE, Case
from .multiply import gemm_kernels
from .plan import build_plan
from .selection import Card, candidates
from .spec import Spec
from .stock.block_scaled import fits_fp4_cores
from .tiles import Tile, tiles

_FORMATS = [each for each in ENCODINGS if each.format != "int4" or each.name in ("int4g128", "int4g32z")]
_FORMATS += [each for each in FP8_ENCODINGS if each.format != "int4" or each.name == "int4g128_for_fp8"]
_FEW = 64  # tokens. A smaller tile meets all its cases with fewer, and a sanitizer is slow.


class Result(NamedTuple):
    case: str
    error: float  # the worst token's

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':7}{self.error:.1e}  {self.case}"


def selftest(device: torch.device | str = "cuda", encodings: Iterable[Encoding] = _FORMATS) -> Iterator[Result]:
    if not torch.cuda.is_available():
        raise PlanError("The self-test needs an NVIDIA GPU, and PyTorch sees none.")
    card, encodings = Card.of(device), list(encodings)
    arch = card.arch
    scaled = [form for each in encodings if fits_fp4_cores(form := Form(each, 352, 264, Gate.SILU, 0, True), arch)]
    ours = [kernel for each in encodings for exact in (False, True) for kernel in gemm_kernels(each, arch, exact)]
    preload([*(kernel for form in scaled for kernel in gemm_kernels(form, arch)), *ours])
    for encoding in encodings:
        for spec in ragged_specs(encoding):
            yield from check_tiles(spec, device)
        for tile, spec in crowded_specs(encoding, card).items():
            yield from check_tiles(spec, device, only=tile)
    for form in (*scaled, *(form._replace(gate=None) for form in scaled)):
        yield from check_tiles(Spec(300, form, input_format=form.input_format), device)


def ragged_specs(encoding: Encoding) -> list[Spec]:
    """Every epilogue, on shapes that end inside a tile along every axis."""
    group = max(encoding.group_size, 32)
    k, short_k = 17 * group, {"bf16": 36, "fp8": 36, "nvfp4": 48}.get(encoding.format, 3 * group)
    specs = [
        Spec(3, Form(encoding, short_k, 301), torch.float32, accumulate=True),
        Spec(19, Form(encoding, k, 301), accumulate=True),
        Spec(19, Form(encoding, k, 75, Gate.GELU), torch.float32),
        Spec(300, Form(encoding, 2 * k, 328), accumulate=True),
        Spec(300, Form(encoding, k, 168, Gate.SILU)),
        Spec(300, Form(encoding, 3 * k, 328), deterministic=True),
        Spec(19, Form(encoding, 3 * k, 328), deterministic=True),
        Spec(19, Form(encoding, k, 104, Gate.clamped(2), EXPERTS)),
        Spec(288, Form(encoding, 2 * k, 200, experts=EXPERTS)),
        Spec(288, Form(encoding, k, 104, Gate.clamped(2), EXPERTS)),
    ]
    if not encoding.for_fp8:
        return specs
    return [spec for spec in specs if spec.tokens < _FEW and not spec.deterministic] + [
        spec._replace(input_format="fp8") for spec in specs
    ]


def crowded_specs(encoding: Encoding, card: Card) -> dict[Tile, Spec]:
    """For each persistent tile, a ragged shape with more tiles than blocks, so that some reuse their buffers."""
    specs = {}
    for tile in (*tiles(encoding, card.arch, False), *tiles(encoding, card.arch, True)):
        if tile.persistent:  # four tiles along the tokens, by a third of the blocks along the rows
            k = 4224 if tile.folds else 384  # a shorter K may not be split
            form = Form(encoding, k, card.multiprocessors * tile.blocks // 3 * tile.rows + 8)
            specs[tile] = Spec(3 * tile.tokens + 1, form, deterministic=tile.folds, input_format=tile.input_format)
    return specs


def check_tiles(spec: Spec, device: torch.device | str, only: Tile | None = None) -> Iterator[Result]:
    """One result for each tile that can run `spec`, or for `only`: the worst of its ways to split K."""
    index = torch.empty(0, device=device).get_device()
    case = Case(spec, device, device)
    errors: defaultdict[str, list[float]] = defaultdict(list)
    for choice in candidates(spec, Card.of(index)):
        tile = choice.tile
        # CUTLASS's BF16 kernel is left out, as it takes a minute to compile. It has its trial when it is asked for.
        wanted = not tile.tokens < _FEW < spec.tokens if isinstance(tile, Tile) else spec.form.block_scaled
        if tile == only if only else wanted:
            errors[tile.name].append(case.error(build_plan(spec, choice, index)))
    for name, found in errors.items():
        yield Result(f"{spec} on {name}", max(found))
