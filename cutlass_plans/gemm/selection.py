"""Chooses a tile, and a split of K, by a model of their cost."""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch

from ..runtime.launch import device_arch
from ..weights.encoding import ceil_div, round_up
from ..weights.packing import Form
from .cost import COSTS
from .spec import Spec, check_formats
from .stock import bf16, block_scaled
from .stock.kernel import StockKernel
from .tiles import HOPPER, Tile, tiles

SPLITS = (1, 2, 3, 4, 6, 8)  # 8 is the largest cluster that every card has
_FIXED_SPLIT_UNIT = 4  # K blocks. Every stage of a deterministic tile divides it.
_DENSE_UNSPLIT = 64  # K blocks, up to which a deterministic BF16 GEMM is quicker without a split
_FIXED_BLOCKS = 192  # that a deterministic split aims at: enough for an H100, and still one wave of clusters
_STREAM_K_WAVES = 16  # after more, an idle last wave costs next to nothing
_STREAM_K_X_BYTES = 24 << 20  # its blocks are each at another part of K, so L2 must hold all of the activations
_LIKE_STOCK = Tile(128, 256, 1, wgmma=True, blocks=1, persistent=True, buffers=2, pair=2)  # and as fast as CUTLASS's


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
    segment_steps: int  # the K blocks of one split of K
    split: int  # blocks of a cluster, which take one split each
    microseconds: float = field(default=0.0, compare=False)  # predicted
    stream_k: int = 0  # blocks that share the tiles along K, through a workspace

    def __str__(self) -> str:
        return (
            self.tile.name
            + f" split {self.split}" * (self.split > 1)
            + f" stream-K {self.stream_k}" * (self.stream_k > 0)
        )


def candidates(spec: Spec, card: Card) -> list[Choice]:
    """Every way to run `spec`, from the fastest on. CUTLASS's BF16 kernel is last: it takes a minute to compile."""
    check_formats(spec)
    if spec.form.block_scaled:
        found = [
            Choice(kernel, spec.form.k_blocks, 1, block_scaled.predict(spec, kernel, card.multiprocessors))
            for kernel in block_scaled.gemms(spec.form, card.arch, spec.deterministic)
        ]
    else:
        listed = tiles(spec.form.encoding, card.arch, spec.deterministic)
        found = [choice for tile in listed for choice in choices_of(tile, spec, card)]
    found.sort(key=lambda choice: choice.microseconds)
    if card.arch == bf16.KERNEL.arch and bf16.fits(spec.form, spec.out_dtype) and not spec.deterministic:
        whole = spec.form.k_blocks, 1
        found.append(Choice(bf16.KERNEL, *whole, COSTS.microseconds(spec, card.multiprocessors, _LIKE_STOCK, *whole)))
    return found


def choices_of(tile: Tile, spec: Spec, card: Card) -> list[Choice]:
    """The ways in which the tile can run `spec`, from the most splits of K to the fewest."""
    if tile.input_format != spec.input_format:
        return []
    if spec.form.experts and not tile.has_room_for(spec.form.experts, spec.form.encoding, card.arch):
        return []
    divisions, predict = _divisions(spec, tile), partial(COSTS.microseconds, spec, card.multiprocessors, tile)
    found = [Choice(tile, *division, predict(*division)) for division in divisions]
    if found and tile.stream_k and not spec.form.experts and not spec.deterministic:
        whole = divisions[0]
        return [Choice(tile, *whole, predict(*whole, grid), grid) for grid in _stream_k_grids(spec, tile, card)] + found
    return found


def _stream_k_grids(spec: Spec, tile: Tile, card: Card) -> list[int]:
    """The whole card, and for fewer tiles than that, grids that cut each tile evenly."""
    count, stages = tile.count(spec.tokens, spec.form.rows), ceil_div(spec.form.k_blocks, tile.k_blocks)
    x_bytes = tile.input_bytes * spec.tokens * spec.form.in_features
    if count > _STREAM_K_WAVES * card.multiprocessors or x_bytes > _STREAM_K_X_BYTES:
        return []
    grids = {min(count * split, card.multiprocessors) for split in SPLITS[1:] if split <= stages}
    return sorted(grids, reverse=True)


def _divisions(spec: Spec, tile: Tile) -> list[tuple[int, int]]:
    """The ways in which a tile can split K, as (K blocks of a split, blocks of a cluster)."""
    k_blocks = spec.form.k_blocks
    if tile.persistent:
        length = _fixed_split(spec.form) if spec.deterministic else k_blocks
        writable = not tile.buffers or (spec.out_dtype == torch.bfloat16 and spec.form.out_features % 8 == 0)  # by TMA
        return [(length, 1)] if writable and tile.folds == (length < k_blocks) else []
    if spec.deterministic:
        lengths = {_fixed_split(spec.form)}
    else:
        lengths = {round_up(ceil_div(k_blocks, split), tile.k_blocks) for split in SPLITS}
    return [(length, ceil_div(k_blocks, length)) for length in sorted(lengths)]


def _fixed_split(form: Form) -> int:
    """The K blocks of a split that suits small M. It follows from the weight alone, so all token counts sum alike."""
    if form.encoding.for_fp8:  # its tiles have no room for a third accumulator
        return round_up(form.k_blocks, _FIXED_SPLIT_UNIT)
    blocks = ceil_div(form.rows, 64) * (4 if form.experts else 1)
    if form.encoding.format == "bf16" and form.k_blocks <= _DENSE_UNSPLIT and blocks >= _FIXED_BLOCKS / 5:
        return round_up(form.k_blocks, _FIXED_SPLIT_UNIT)  # 32-row tiles keep the memory busy, and need no cluster
    split = min(max(round(_FIXED_BLOCKS / blocks), 1), 4)
    return round_up(ceil_div(form.k_blocks, split), _FIXED_SPLIT_UNIT)
