"""Predicts a tile's time, so that selection need not measure. `mirgemm-profile fit` fits the constants."""

import json
import math
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..weights.encoding import Encoding, ceil_div, round_up
from .spec import Spec
from .tiles import Tile

FITTED = Path(__file__).with_name("costs.json")  # to an H100

_CLOCKS_PER_US, _MEMORY_BYTES_PER_US = 1750, 3.1e6
# A cluster of more than two blocks must lie within one GPC. These are an H100's, and 8 multiprocessors are in none.
_GPCS, _OF_MULTIPROCESSORS = (18, 18, 16, 16, 16, 16, 16, 8), 132


class TileCost(NamedTuple):
    k_block: float  # clocks for each K block
    rest: float  # clocks to fill the pipeline and for the epilogue
    shared: float  # a block's time beside a second one on its multiprocessor, over its time alone
    launch_us: float  # that no overlap with the previous kernel hides
    memory: float  # the time that it takes to read a byte from memory, over that at the card's full bandwidth


@dataclass(frozen=True)
class Costs:
    tiles: dict[str, TileCost]  # by `tile_key`
    crowding: float  # a grid that starts beside the previous kernel puts some blocks in twos, though all could be alone
    crowding_after_gemm: float  # more so if that kernel fills the card, and frees it one multiprocessor at a time
    tail: float  # the time of a nearly empty last wave, over that of a full one
    join: float  # clocks to add a cluster's partial sums: a constant,
    join_per_block: float  # some for each of its blocks,
    join_per_output: float  # and some for each output of the tile
    fixup: float  # clocks for stream-K to pass a tile's sums on: a constant,
    fixup_per_block: float  # some for each block that leaves sums,
    fixup_per_output: float  # and some for each of those sums
    reread: float  # of the weight, for each further token tile of stream-K: its blocks seldom meet in L2
    find_expert: float  # clocks for a tile, and for each 32 experts
    int4: float  # clocks more than FP4's to dequantize 64 rows of a K block,
    int4_to_fp8: float  # and to convert them to E4M3
    l2_bytes_per_us: float
    blend: float  # the norm that joins the times to multiply and to read, which overlap, but not fully

    @staticmethod
    def read(path: Path) -> "Costs":
        values = json.loads(path.read_bytes())
        return Costs(**values | {"tiles": {key: TileCost(*cost) for key, cost in values["tiles"].items()}})

    def to_json(self) -> str:
        """With one line for each tile."""
        values = asdict(self)
        tiles = ",\n".join(f"    {json.dumps(key)}: {json.dumps(cost)}" for key, cost in values.pop("tiles").items())
        return json.dumps(values | {"tiles": None}, indent=2).replace("null", f"{{\n{tiles}\n  }}") + "\n"

    def of_tile(self, tile: Tile, encoding: Encoding) -> TileCost:
        """A tile that has not been timed gets an estimate from its size."""
        if fitted := self.tiles.get(tile_key(tile, encoding)):
            return fitted
        if tile.folds:  # no sweep is deterministic, and folding adds little to the same tile's time
            return self.of_tile(replace(tile, folds=False, pair=1), encoding)
        if twin := self.tiles.get(tile_key(replace(tile, k_groups=4), encoding)):  # likewise, with warps along K
            return twin
        k_block = tile.rows / 64 * (55 + 1.8 * tile.tokens) * (0.55 if tile.fp8 else 1 if tile.wgmma else 1.4)
        return TileCost(k_block, 500 + 0.17 * tile.rows * tile.tokens, 2.1, 1.7, 1.0)

    def microseconds(
        self, spec: Spec, multiprocessors: int, tile: Tile, split_k_blocks: int, split: int, stream_k: int = 0
    ) -> float:
        """The blocks' clocks, against the time to read the weight from memory and every tile's operands from L2."""
        form, cost = spec.form, self.of_tile(tile, spec.form.encoding)
        weights, count = 1.0, float(tile.count(spec.tokens, form.rows))
        if form.experts:  # the tokens are taken to fall on them at random
            weights = form.experts * (1 - (1 - 1 / form.experts) ** spec.tokens)
            each = spec.tokens / weights
            token_tiles = weights * (1 if each + 2 * each**0.5 < tile.tokens else max(1, each / tile.tokens + 0.5))
            count = token_tiles * tile.count(1, form.rows)
        slower = (self.int4_to_fp8 if tile.fp8 else self.int4) * (form.encoding.format == "int4")
        k_blocks = round_up(form.k_blocks if tile.persistent else split_k_blocks, tile.k_blocks)
        mainloop = k_blocks * (cost.k_block + slower * tile.rows / 64)
        rest, outputs = cost.rest + self.find_expert * ceil_div(form.experts, 32), tile.rows * tile.tokens
        if stream_k:
            leavers = stream_k / count - 1 if stream_k % count == 0 else math.ceil(stream_k / count)
            fixup = self.fixup + leavers * (self.fixup_per_block + self.fixup_per_output * outputs)
            clocks = count / stream_k * mainloop + math.ceil(count / stream_k) * rest + fixup
            if stream_k % count:
                weights += self.reread * (ceil_div(spec.tokens, tile.tokens) - 1) * min(2 * stream_k / count, 1)
        else:
            join = self.join + self.join_per_block * split + self.join_per_output * outputs if split > 1 else 0
            crowding = self.crowding_after_gemm if follows_a_full_card(spec) else self.crowding
            waves = self._waves(count / _clusters(multiprocessors, tile.blocks, split), tile, cost, crowding)
            clocks = waves * (mainloop + rest + join)
        row_bytes = form.in_features * form.encoding.bytes_per_weight
        x_row_bytes = tile.input_bytes * form.in_features
        tile_bytes = tile.rows * row_bytes + x_row_bytes * min(tile.tokens, spec.tokens) / tile.pair
        times = (
            clocks / _CLOCKS_PER_US,
            weights * form.rows * row_bytes * cost.memory / _MEMORY_BYTES_PER_US,
            count * tile_bytes / self.l2_bytes_per_us,
        )
        return cost.launch_us + math.pow(sum(time**self.blend for time in times), 1 / self.blend)

    def _waves(self, fillings: float, tile: Tile, cost: TileCost, crowding: float) -> float:
        """The time of a grid that fills the card so many times, over that of one block which is alone."""
        full = math.ceil(fillings) - 1
        last = fillings - full
        if tile.blocks == 1:
            return full + self.tail + (1 - self.tail) * last
        return cost.shared * full + 1 + (cost.shared - 1) * (1 if last > 0.5 else min(crowding * last, 1))


def follows_a_full_card(spec: Spec) -> bool:
    """In a model such a GEMM follows attention or another GEMM, and any other follows a norm or a quantizer."""
    return (spec.accumulate or spec.settled) and spec.input_format != "fp8"


@cache
def _clusters(multiprocessors: int, blocks: int, size: int) -> float:
    """How many clusters of `size` run at once, with `blocks` on each multiprocessor."""
    if size <= 2:
        return max(multiprocessors * blocks // size, 1)
    return max(sum(gpc * blocks // size for gpc in _GPCS) * multiprocessors / _OF_MULTIPROCESSORS, 1)


@cache
def tile_key(tile: Tile, encoding: Encoding) -> str:
    """The formats that a tile dequantizes take nearly the same time, and share their constants."""
    as_it_lies = encoding.element == ("e4m3" if tile.fp8 else "bf16")
    return f"{encoding.element if as_it_lies else 'quantized'} {tile.name}"


COSTS = Costs.read(FITTED)
