"""Chooses a tile, and a split of K, by a model of their cost."""

import math
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from ..runtime.launch import device_arch
from ..weights.encoding import ceil_div, round_up
from ..weights.packing import Form
from .spec import Spec, check_formats
from .stock import bf16, block_scaled
from .stock.kernel import StockKernel
from .tiles import HOPPER, Tile, tiles

SPLITS = (1, 2, 3, 4, 6, 8)  # 8 is the largest cluster that every card has
SEGMENT_UNIT = 4  # steps. Every stage of a deterministic tile divides it.
_FIXED_BLOCKS = 192  # that a deterministic split aims at: enough for an H100, and still one wave of clusters
_LIKE_STOCK = Tile(256, 128, 1, 2, wgmma=True, blocks=1, persistent=True, buffers=2, pair=2, clocks=(1107, 800))

_LAUNCH_US, _CLOCKS_PER_US, _BYTES_PER_US = 1.7, 1750, 3.1e6
_SHARED = 2.2  # a block's time beside a second one, over its time alone
_CROWDING = 0.94  # a grid that starts beside the kernel ahead puts some blocks in twos, though there is room for all
_STRANDED = 8.2  # for each block of a cluster, the places that are lost as clusters must lie within groups
_BLEND = 2.2  # the norm that joins the times to multiply and to read: they overlap, but not fully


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
    """Every way to run `spec`, from the fastest on. CUTLASS's BF16 kernel is last: it takes a minute to compile."""
    check_formats(spec)
    if spec.form.block_scaled:
        found = [
            Choice(kernel, spec.form.k_blocks, 1, block_scaled.predict(spec, kernel, card.multiprocessors))
            for kernel in block_scaled.gemms(spec.form, card.arch, spec.deterministic)
        ]
    else:
        found = [
            Choice(tile, segment, split, predict(spec, card, tile, segment, split))
            for tile in tiles(spec.form.encoding, card.arch, spec.deterministic)
            for segment, split in divisions(spec, tile)
        ]
    found.sort(key=lambda choice: choice.microseconds)
    if card.arch == bf16.KERNEL.arch and bf16.fits(spec.form, spec.out_dtype) and not spec.deterministic:
        steps = spec.form.k_blocks
        found.append(Choice(bf16.KERNEL, steps, 1, predict(spec, card, _LIKE_STOCK, steps, 1)))
    return found


def divisions(spec: Spec, tile: Tile) -> list[tuple[int, int]]:
    """The ways in which a tile can divide K, as (steps of a segment, blocks)."""
    steps = spec.form.k_blocks
    if tile.persistent:
        segment = _fixed_segment(spec.form) if spec.deterministic else steps
        writable = not tile.buffers or (spec.out_dtype == torch.bfloat16 and spec.form.out_features % 8 == 0)  # by TMA
        return [(segment, 1)] if writable and tile.folds == (segment < steps) else []
    if spec.deterministic:
        segments = {_fixed_segment(spec.form)}
    else:
        segments = {round_up(ceil_div(steps, split), tile.k_blocks) for split in SPLITS}
    return [(segment, ceil_div(steps, segment)) for segment in sorted(segments)]


def _fixed_segment(form: Form) -> int:
    """Splits K as far as few tokens need, by the weight's shape alone, so that all token counts sum alike."""
    blocks = ceil_div(form.rows, 64) * (4 if form.experts else 1)
    split = min(max(round(_FIXED_BLOCKS / blocks), 1), 4)
    return round_up(ceil_div(form.k_blocks, split), SEGMENT_UNIT)


def predict(spec: Spec, card: Card, tile: Tile, segment: int, split: int) -> float:
    """Microseconds: waves of blocks, each of which takes its tile's clocks, against the weight's bytes."""
    form, weights, token_tiles = spec.form, 1.0, float(ceil_div(spec.tokens, tile.tokens))
    if form.experts:  # the rows are taken to fall on them at random
        weights = form.experts * (1 - (1 - 1 / form.experts) ** spec.tokens)
        each = spec.tokens / weights
        token_tiles = weights * (1 if each + 2 * each**0.5 < tile.tokens else max(1, each / tile.tokens + 0.5))
    blocks = token_tiles * round_up(ceil_div(form.rows, tile.rows), tile.pair) * split

    places = max(card.multiprocessors * tile.blocks - (_STRANDED * split if split > 2 else 0), split)
    waves: float = math.ceil(blocks / places)
    if tile.blocks > 1:
        last = blocks / places - (waves - 1)
        waves = _SHARED * (waves - 1) + (_SHARED if last > 0.5 else 1 + (_SHARED - 1) * _CROWDING * last)
    steps = round_up(form.k_blocks if tile.persistent else segment, tile.k_blocks)
    join = 1100 + 33 * split + 0.072 * tile.rows * tile.tokens if split > 1 else 0  # clocks to add a cluster's sums
    multiplying = waves * (steps * tile.clocks[0] + tile.clocks[1] + join) / _CLOCKS_PER_US
    reading = weights * form.rows * form.in_features * form.encoding.bytes_per_weight / _BYTES_PER_US
    return _LAUNCH_US + math.pow(multiplying**_BLEND + reading**_BLEND, 1 / _BLEND)
