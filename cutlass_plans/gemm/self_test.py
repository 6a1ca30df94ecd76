"""Checks every kind of plan against its definition, on whatever GPU is present."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import PlanError
from ..runtime.launch import preload
from ..weights.block_scaled import swizzle
from ..weights.encoding import ENCODINGS, Encoding, Gate
from ..weights.packing import Form
from ..weights.samples import random_packed, random_weight
from .multiply import gemm_kernels
from .plan import make_plan
from .reference import reference_matmul
from .selection import Card, candidates
from .spec import QuantizedInput, Spec
from .stock.block_scaled import fits_fp4_cores
from .tiles import Tile, tiles

TOLERANCE = 4e-3  # of any row's norm. Rounding to BF16 costs half of it.

_FORMATS = [each for each in ENCODINGS if each.format != "int4" or each.name in ("int4g128", "int4g32z")]
_EXPERTS = 5
_FEW = 64  # tokens. A smaller tile meets all its cases with fewer, and a sanitizer is slow.


class Result(NamedTuple):
    case: str
    error: float  # the worst row's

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
    for form in scaled:
        yield from _check_block_scaled(form, device)
        yield from _check_block_scaled(form._replace(gate=None), device)


def ragged_specs(encoding: Encoding) -> list[Spec]:
    """Every epilogue, on shapes that end inside a tile along every axis."""
    group = max(encoding.group_size, 32)
    k, short_k = 17 * group, {"bf16": 36, "fp8": 36, "nvfp4": 48}.get(encoding.format, 3 * group)
    return [
        Spec(3, Form(encoding, short_k, 301), torch.float32, accumulate=True),
        Spec(19, Form(encoding, k, 301), accumulate=True),
        Spec(19, Form(encoding, k, 75, Gate.GELU), torch.float32),
        Spec(300, Form(encoding, 2 * k, 328), accumulate=True),
        Spec(300, Form(encoding, k, 168, Gate.SILU)),
        Spec(300, Form(encoding, 3 * k, 328), deterministic=True),
        Spec(19, Form(encoding, k, 104, Gate.clamped(2), _EXPERTS)),
        Spec(288, Form(encoding, 2 * k, 200, experts=_EXPERTS)),
        Spec(288, Form(encoding, k, 104, Gate.clamped(2), _EXPERTS)),
    ]


def crowded_specs(encoding: Encoding, card: Card) -> dict[Tile, Spec]:
    """For each persistent tile, a ragged shape with more tiles than blocks, so that some reuse their buffers."""
    k = 3 * max(encoding.group_size, 128)  # two segments, for a tile that folds
    specs = {}
    for tile in (*tiles(encoding, card.arch, False), *tiles(encoding, card.arch, True)):
        if tile.persistent:  # four tiles along the tokens, by a third of the blocks along the rows
            form = Form(encoding, k, card.multiprocessors * tile.blocks // 3 * tile.rows + 8)
            specs[tile] = Spec(3 * tile.tokens + 1, form, deterministic=tile.folds)
    return specs


def check_tiles(spec: Spec, device: torch.device | str, only: Tile | None = None) -> Iterator[Result]:
    """One result for each of our tiles that can run `spec`, or for `only`: the worst of its ways to split K."""
    form, tokens, offsets = spec.form, spec.tokens, None
    weight = random_packed(form, device)
    weight = weight.followed_by(weight)  # so that the prefetch runs too
    if form.experts:
        offsets = torch.tensor([0, 0, 1, tokens - 7, tokens - 7, tokens], dtype=torch.int32, device=device)
    # Both operands lie inside larger tensors of NaN, which a read or a write out of bounds would meet.
    x = _inside_nan(tokens, form.in_features, torch.bfloat16, device).normal_()
    before = torch.randn(tokens, form.out_features, device=device).to(spec.out_dtype)
    expected = reference_matmul(x, weight, spec.out_dtype, before if spec.accumulate else None, offsets)
    worst: dict[Tile, Tensor] = {}
    for choice in candidates(spec, Card.of(device)):
        if isinstance(choice.tile, Tile) and (choice.tile == only if only else not choice.tile.tokens < _FEW < tokens):
            out = _inside_nan(tokens, form.out_features, spec.out_dtype, device).copy_(before)
            error = _error(make_plan(spec, device, choice).execute(x, weight, out, offsets), expected)
            assert out._base is not None
            error += (out._base.isfinite().sum() - out.numel()).abs()
            worst[choice.tile] = error.maximum(worst.get(choice.tile, error))
    for tile, error in worst.items():
        yield Result(f"{spec} on {tile.name}", float(error))


def _check_block_scaled(form: Form, device: torch.device | str) -> Iterator[Result]:
    weight, values = random_packed(form, device), random_weight(form.encoding, 300, form.in_features, device)
    assert values.scales is not None
    x = QuantizedInput(values.format, values.codes, swizzle(values.scales.view(torch.uint8)))
    spec, expected = Spec(300, form, input_format=x.format), reference_matmul(x, weight)
    for choice in candidates(spec, Card.of(device)):
        plan, out = make_plan(spec, device, choice), torch.full_like(expected, torch.nan)
        plan.execute(x, weight, out, workspace=out.new_empty(plan.workspace_bytes, dtype=torch.uint8))
        roundings = 3 if form.gate else 1  # this gate's two operands pass through BF16
        yield Result(f"{spec} on {choice}", float(_error(out, expected)) / roundings)


def _inside_nan(rows: int, columns: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    room = torch.full((rows + 2, columns // 8 * 8 + 24), torch.nan, dtype=dtype, device=device)
    return room[1:-1, 8 : 8 + columns]


def _error(found: Tensor, expected: Tensor) -> Tensor:
    return ((found.float() - expected).norm(dim=1) / expected.float().norm(dim=1)).max()
