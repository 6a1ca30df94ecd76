"""Chooses a tile, and a split of K, by a model of their cost."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from .encoding import STEP, ceil_div, round_up
from .launch import device_arch
from .packing import Form
from .spec import Spec
from .stock import bf16
from .stock.kernel import StockKernel
from .tiles import HOPPER, Tile, tiles

MAX_SPLIT = 8  # the largest cluster that every card has
SEGMENT_UNIT = 4  # steps. Every stage of a deterministic tile divides it.
_LIKE_STOCK = Tile(256, 128, 1, 2, wgmma=True, blocks=1, persistent=True, buffers=2, pair=2)


class Card(NamedTuple):
    """What selection knows of a GPU. The default is an H100 SXM."""

    arch: str = HOPPER
    multiprocessors: int = 132

    @staticmethod
    @cache
    def of(device: torch.device | str | int) -> "Card":
        return Card(device_arch(device), torch.cuda.get_device_properties(device).multi_processor_count)


@dataclass(frozen=True)
class Choice:
    tile: Tile | StockKernel
    segment_steps: int  # K is summed in segments of this many steps
    split: int  # blocks that take a segment each
    microseconds: float = field(default=0.0, compare=False)  # predicted

    def __str__(self) -> str:
        return self.tile.name + (f" split {self.split}" if self.split > 1 else "")


def candidates(spec: Spec, card: Card) -> list[Choice]:
    """Every way to run `spec`, ours from the fastest on. CUTLASS's own is last: it takes a minute to compile."""
    found = [
        Choice(tile, segment, split, predict(spec, card, tile, segment, split))
        for tile in tiles(spec.form.encoding, card.arch, spec.deterministic)
        for segment, split in divisions(spec, tile)
    ]
    found.sort(key=lambda choice: choice.microseconds)
    if card.arch == bf16.KERNEL.arch and bf16.fits(spec.form, spec.out_dtype) and not spec.deterministic:
        steps = spec.form.steps
        found.append(Choice(bf16.KERNEL, steps, 1, predict(spec, card, _LIKE_STOCK, steps, 1)))
    return found


def divisions(spec: Spec, tile: Tile) -> list[tuple[int, int]]:
    """The ways in which a tile can divide K, as (steps of a segment, blocks)."""
    steps = spec.form.steps
    if tile.persistent:
        segment = _fixed_segment(spec.form) if spec.deterministic else steps
        writable = not tile.buffers or (spec.out_dtype == torch.bfloat16 and spec.form.out_features % 8 == 0)  # by TMA
        return [(segment, 1)] if writable and tile.folds == (segment < steps) else []
    if spec.deterministic:
        segments = {_fixed_segment(spec.form)}
    else:
        segments = {round_up(ceil_div(steps, split), tile.steps) for split in range(1, MAX_SPLIT + 1)}
    return [(segment, ceil_div(steps, segment)) for segment in sorted(segments)]


def _fixed_segment(form: Form) -> int:
    """Splits K as far as few tokens need, by the weight's shape alone, so that all token counts sum alike."""
    blocks = ceil_div(form.rows, 128) * (4 if form.experts else 1)
    split = min(max(round(Card().multiprocessors / blocks), 1), 4)
    return round_up(ceil_div(form.steps, split), SEGMENT_UNIT)


def predict(spec: Spec, card: Card, tile: Tile, segment: int, split: int) -> float:
    form = spec.form
    weights = form.experts * (1 - (1 - 1 / form.experts) ** spec.tokens) if form.experts else 1
    token_tiles = (
        max(weights, spec.tokens / tile.tokens + weights / 2) if form.experts else ceil_div(spec.tokens, tile.tokens)
    )
    blocks = token_tiles * round_up(ceil_div(form.rows, tile.rows), tile.pair) * split
    steps = round_up(form.steps, tile.steps) if tile.buffers else segment
    step_bytes = STEP * (tile.rows * form.encoding.bytes_per_weight + 2 * tile.tokens / tile.pair)
    clocks = max(tile.rows * tile.tokens / 32 * (1 if tile.wgmma else 1.7), tile.rows * 1.4, step_bytes / 45)
    epilogue = tile.rows * tile.tokens * (0.04 if tile.buffers else 0.15) + 500 * (split > 1)
    compute = -(-blocks // card.multiprocessors) * (steps * clocks + epilogue) / 1700
    memory = weights * form.rows * form.in_features * form.encoding.bytes_per_weight / 3e6
    return 1.5 + (compute**3 + memory**3) ** (1 / 3)
