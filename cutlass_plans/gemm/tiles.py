"""The tiles that are compiled, and the resources that each takes. `csrc/tile.cuh` counts the same bytes."""

from dataclasses import dataclass
from functools import cache, partial

from ..runtime.targets import TARGETS
from ..weights.encoding import K_BLOCK, TILE_ROWS, Encoding, ceil_div, round_up

HOPPER = "sm_90a"
STAGED_TOKENS = 64
MAX_STAGES = 12

_BOX_LIMIT = 256  # elements that TMA copies along one axis
_REGISTERS = 512  # for each lane of a multiprocessor's quarter, which holds every fourth warp
_MOST_REGISTERS = 232
_SHARED_BYTES_OF_TWO = 110 << 10  # for each of two blocks on a multiprocessor, with room for a small third
_MANY_EXPERTS = 1024  # whose table fits beside any of those smaller blocks, on every card


@dataclass(frozen=True)
class Tile:
    """A block's share of the output, `rows` of the weight by `tokens`, and how its warps go about it."""

    rows: int
    tokens: int
    k_blocks: int  # of 64 along K, in one pipeline stage
    warp_tiles: int = 1  # of 16 rows, for each warp
    k_groups: int = 1  # sets of warps that take turns along K
    wgmma: bool = False
    blocks: int = 2  # on a multiprocessor. With two, a kernel loads its weights while the previous one runs.
    persistent: bool = False  # a block takes tile after tile, and never splits K
    buffers: int = 0  # for each warpgroup's output, which TMA writes while a persistent block goes on
    pair: int = 1  # blocks that share their loads of the activations
    stream_k: bool = False  # persistent blocks can share tiles along K: see `csrc/stream_k.cuh`
    folds: bool = False  # a persistent block that sums K in splits, and so gets the bits of a cluster
    fp8: bool = False  # its inputs are FP8, and not BF16

    @property
    def name(self) -> str:
        kind = "fp8" if self.fp8 else "wgmma" if self.wgmma else "mma"
        mainloop = f"{kind}_{self.rows}x{self.tokens}x{self.k_blocks * K_BLOCK}"
        warps = f"_warps{self.row_warps}x{self.k_groups}"
        stream = (f"_stream{self.buffers}" if self.buffers else "_loop" * self.persistent) + "_twice" * (
            self.blocks > 1
        )
        return mainloop + warps + stream + "_pair" * (self.pair > 1) + "_fold" * self.folds

    @property
    def input_format(self) -> str:
        return "fp8" if self.fp8 else "bf16"

    @property
    def input_bytes(self) -> int:
        """Of one value."""
        return 1 if self.fp8 else 2

    @property
    def row_warps(self) -> int:
        return self.rows // TILE_ROWS // self.warp_tiles

    @property
    def warps(self) -> int:
        """The consumer warps, which multiply."""
        return self.row_warps * self.k_groups

    @property
    def paced(self) -> bool:
        """With small M a launch is so short that it matters when the weight is asked for: see `producer.cuh`."""
        return self.tokens <= 16 and not self.wgmma

    @property
    def threads(self) -> int:
        """A block that is alone has a whole warpgroup for its two producers, which can give its registers away."""
        return 32 * self.warps + (128 if self._trades_registers else 64)

    @property
    def registers(self) -> int:
        """Of a thread at launch. A small-M block leaves half of each quarter's registers to the next kernel."""
        warps = self.threads // 32
        in_quarter = ceil_div(self.blocks * warps, 4) if self.wgmma else self.blocks * ceil_div(warps, 4)
        return min(_REGISTERS // in_quarter // 8 * 8, _MOST_REGISTERS)

    @property
    def traded_registers(self) -> tuple[int, int]:
        """A producer's and a consumer's, or zeros where they keep what they have."""
        if not self._trades_registers:
            return 0, 0
        groups = self.warps // 4
        return 40, min((self.registers * (groups + 1) - 40) // groups // 8 * 8, _MOST_REGISTERS)

    @property
    def _trades_registers(self) -> bool:
        return self.wgmma and self.blocks == 1

    def count(self, tokens: int, rows: int) -> int:
        """How many tiles a dense output has."""
        return ceil_div(tokens, self.tokens) * round_up(ceil_div(rows, self.rows), self.pair)

    def workspace_bytes(self, stream_k_blocks: int) -> int:
        """A tile of FP32 sums for each block, and a flag for each of its warps."""
        return stream_k_blocks * (4 * self.rows * self.tokens + 8 * self.warps)

    def scale_words(self, encoding: Encoding) -> int:
        """Of 16 rows, in one stage."""
        return ceil_div(self.k_blocks * K_BLOCK, encoding.scale_span) * TILE_ROWS * encoding.scale_bytes // 4

    def fits(self, encoding: Encoding, arch: str) -> bool:
        """With wider codes a tile may have too few stages. Stream-K's have close neighbours, so they ask more."""
        if self.fp8 and encoding.format == "fp8_block" and (self.k_blocks != 2 or self.rows * self.tokens > 128 * 192):
            return False  # a stage must be one block, whose sums need a second accumulator
        stages = 3 if self.stream_k else 2
        return self.scale_words(encoding) <= _BOX_LIMIT and self.stages(encoding, arch) >= stages

    def has_room_for(self, experts: int, encoding: Encoding, arch: str) -> bool:
        own = self.shared_bytes(encoding, self.stages(encoding, arch))
        return own + expert_table_bytes(experts) <= TARGETS[arch].shared_bytes

    def stages(self, encoding: Encoding, arch: str) -> int:
        most = TARGETS[arch].shared_bytes
        room = most if self.blocks == 1 else min(most - expert_table_bytes(_MANY_EXPERTS), _SHARED_BYTES_OF_TWO)
        return max(count for count in range(MAX_STAGES + 1) if self.shared_bytes(encoding, count) <= room)

    def shared_bytes(self, encoding: Encoding, stages: int) -> int:
        operands = self.k_blocks * K_BLOCK * (self.input_bytes * self.tokens + self.rows * encoding.code_bits // 8)
        scales = round_up(4 * self.rows // TILE_ROWS * self.scale_words(encoding), 128)
        partials = 4 * self.k_groups * self.tokens * (self.rows + 4) * self.persistent
        epilogue = self.warps // 4 * self.buffers * STAGED_TOKENS * 128 if self.buffers else self.rows * 8 + partials
        epilogue += self.fp8 * (self.warps // 4 if self.buffers else 1) * self.tokens * 4
        barriers = 8 * (3 if self.paced else 2)
        return round_up(stages * (operands + scales), 1024) + epilogue + stages * barriers


def expert_table_bytes(experts: int) -> int:
    """Of shared memory: see `csrc/expert_table.cuh`."""
    return 8 * (round_up(experts, 32) + 1) if experts else 0


_loop = partial(Tile, persistent=True)
_wgmma = partial(Tile, wgmma=True)
_stream = partial(Tile, wgmma=True, blocks=1, persistent=True, buffers=2)
_stream_k = partial(_stream, stream_k=True)

_QUANTIZED = (
    _loop(16, 1, 16, 1, 8),
    Tile(16, 8, 8, 1, 8),
    _loop(32, 8, 8, 2, 8),
    _loop(48, 8, 8, 3, 8),
    _loop(64, 8, 4, 2, 4),
    Tile(64, 8, 4),
    Tile(112, 8, 4),
    _loop(128, 8, 4),
    Tile(32, 16, 8, 2, 8),
    Tile(48, 16, 8, 3, 8),
    Tile(128, 16, 4),
    _loop(128, 16, 4),
    _wgmma(64, 32, 4),
    _wgmma(128, 32, 4),
    _wgmma(64, 48, 2),
    _wgmma(128, 48, 2),
    _wgmma(64, 64, 2),
    _wgmma(128, 64, 2),
    _wgmma(128, 96, 2, blocks=1),
    _wgmma(128, 128, 2, blocks=1),
    _wgmma(192, 128, 1, blocks=1),
    _wgmma(128, 160, 2, blocks=1),
    _stream_k(192, 32, 4),
    _stream_k(192, 48, 2),
    _stream_k(192, 64, 2),
    _stream_k(256, 64, 2),
    _stream_k(192, 80, 2),
    _stream_k(128, 96, 2),
    _stream_k(192, 112, 2),
    _stream_k(128, 128, 2),
    _stream(128, 128, 2, folds=True),
    _stream_k(192, 128, 2),
    _stream_k(192, 144, 1),
    _stream_k(192, 160, 1),
    _stream_k(192, 176, 1),
    _stream(256, 160, 1, 2),
    _stream_k(128, 192, 1),
    _stream_k(128, 224, 1),
    _stream(128, 256, 1, pair=2),
)
_DENSE = (
    _loop(16, 1, 8, 1, 8),
    _loop(16, 8, 8, 1, 8),
    Tile(32, 8, 4, 1, 4),
    _loop(16, 16, 8, 1, 8),
    _wgmma(64, 16, 2),
    _wgmma(64, 32, 2),
    _wgmma(64, 64, 2, blocks=1),
    _wgmma(128, 64, 1),
    _wgmma(128, 128, 1, blocks=1),
    _wgmma(256, 128, 1, 2, blocks=1),
    _stream(128, 64, 1),
    _stream(128, 128, 1),
    _stream(128, 128, 1, pair=2, folds=True),
    _stream(192, 128, 1),
    _stream(128, 256, 1, pair=2),
)
_fp8 = partial(Tile, wgmma=True, fp8=True)
_fp8_stream = partial(_fp8, blocks=1, persistent=True, buffers=2)
_fp8_stream_k = partial(_fp8_stream, stream_k=True)
_FP8_SPLIT_K = (
    _fp8(64, 32, 4),
    _fp8(128, 128, 2, blocks=1),
    _fp8(192, 128, 2, blocks=1),
)
_TO_FP8 = (  # for 4-bit weights
    *_FP8_SPLIT_K,
    _fp8(128, 32, 4),
    _fp8(64, 64, 4),
    _fp8_stream_k(256, 32, 4),
    _fp8_stream_k(192, 64, 4),
    _fp8_stream_k(256, 64, 4, 2),
    _fp8_stream_k(192, 96, 2),
    _fp8_stream_k(128, 128, 4),
    _fp8_stream_k(192, 128, 2),
    _fp8_stream_k(128, 192, 2),
    _fp8_stream_k(128, 256, 2),
    _fp8_stream(128, 256, 2, pair=2),
)
_IN_FP8 = (
    *_FP8_SPLIT_K,
    _fp8(64, 64, 2),
    _fp8(128, 64, 4, blocks=1),
    _fp8_stream_k(128, 64, 2),
    _fp8_stream_k(192, 64, 2),
    _fp8_stream_k(128, 128, 2),
    _fp8_stream_k(192, 128, 2),
    _fp8_stream_k(128, 256, 2),
    _fp8_stream(128, 256, 2, pair=2),
)
# No card has run these.
_WITHOUT_WGMMA = (Tile(64, 32, 2), Tile(128, 64, 1, 2, blocks=1))


@cache
def tiles(encoding: Encoding, arch: str, deterministic: bool) -> tuple[Tile, ...]:
    """Every tile that a plan may choose. Warps that take turns along K would sum in an order of their own."""
    listed: tuple[Tile, ...] = _DENSE if encoding.format == "bf16" else _QUANTIZED
    if encoding.format == "bf16" and deterministic:  # the small-M tiles of `_DENSE` all take turns along K
        listed += (Tile(32, 8, 4),)
    if encoding.for_fp8:  # BF16 inputs serve small M alone
        small = () if deterministic else (tile for tile in listed if not tile.wgmma)
        listed = (*small, *(_IN_FP8 if encoding.element == "e4m3" else _TO_FP8)) if TARGETS[arch].has_wgmma else ()
    elif not TARGETS[arch].has_wgmma:
        listed = (*(tile for tile in listed if not tile.wgmma), *_WITHOUT_WGMMA)
    fitting = (tile for tile in listed if tile.fits(encoding, arch))
    return tuple(tile for tile in fitting if (tile.k_groups == 1 if deterministic else not tile.folds))
