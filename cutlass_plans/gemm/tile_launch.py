"""Launches one of our kernels for a spec: its grid, and its `Params`."""

import torch
from torch import Tensor

from ..runtime.launch import load
from ..runtime.targets import TARGETS
from ..weights.encoding import Gate, ceil_div, round_up
from ..weights.packing import PackedWeight
from . import tensor_map
from .kernel import GemmKernel
from .params import GateConstants, Params
from .selection import Card, Choice
from .spec import Input, QuantizedInput, Spec
from .tiles import Tile, expert_table_bytes

_BAND_TOKENS = 2048  # so many tokens stay in L2, beside the rows of the weight that are multiplied with them
_PREFETCH_BYTES = 6 << 20  # of an upcoming weight. More can hold up the kernels between the two GEMMs.
_REMEMBERED_OPERANDS = 1024


def _tile_tokens(spec: Spec, tile: Tile) -> int:
    """The tokens are spread evenly over their tiles, in whole periods of the swizzle."""
    if spec.form.experts or tile.pair > 1 or not tile.wgmma:
        return tile.tokens
    return round_up(ceil_div(spec.tokens, ceil_div(spec.tokens, tile.tokens)), 8)


class TileLaunch:
    def __init__(self, spec: Spec, tile: Tile, choice: Choice, device: int, card: Card) -> None:
        tokens, form = spec.tokens, spec.form
        row_units = ceil_div(form.rows, tile.rows * tile.pair)
        token_tiles, band = ceil_div(tokens, tile.tokens), _BAND_TOKENS // tile.tokens
        if form.experts:  # each may end with a tile that is not full. Unused tiles must come last.
            token_tiles, band = min(tokens, tokens // tile.tokens + form.experts), 1
        tile_tokens = _tile_tokens(spec, tile)
        clusters = row_units * token_tiles
        stream_k_tiles = run = longer = 0
        if choice.stream_k:  # it takes the last wave and a full one, so that a tile is seldom in more than two blocks
            stream_k_tiles, clusters = min(clusters, choice.stream_k + clusters % choice.stream_k), choice.stream_k
            run, longer = divmod(stream_k_tiles * ceil_div(form.k_blocks, tile.k_blocks), clusters)
        elif tile.persistent:
            clusters = min(clusters, card.multiprocessors * tile.blocks // tile.pair)

        self._spec, self._tile, self._device = spec, tile, device
        self._cluster = choice.split * tile.pair
        self._grid = (clusters * self._cluster, 1, 1)
        self._constants = Params(
            tokens=tokens,
            out_features=form.out_features,
            rows=form.rows,
            experts=form.experts,
            k_blocks=form.k_blocks,
            split_k_blocks=choice.segment_steps,
            split=choice.split,
            row_units=row_units,
            token_tiles=token_tiles,
            tile_tokens=tile_tokens,
            band=min(band, token_tiles),
            stream_k_tiles=stream_k_tiles,
            stream_k_stages=run,
            stream_k_longer=longer,
            wait_for_offsets=form.experts > 0 and not spec.settled,
            box_per_k_block=tensor_map.has_box_per_k_block(form, tile),
            accumulate=spec.accumulate,
            fp32=spec.out_dtype == torch.float32,
            gated=form.gate is not None,
            gate=GateConstants(*(form.gate or Gate())),
        )
        kernel, more_bytes = GemmKernel(form.encoding, tile, card.arch), expert_table_bytes(form.experts)
        # A small grid that starts as the previous kernel drains would put its blocks in twos on the first free
        # multiprocessors. With just over half of the shared memory each it cannot. One token gains nothing by that.
        if tile.paced and spec.accumulate and tokens > 1 and self._grid[0] <= card.multiprocessors:
            more_bytes = max(more_bytes, TARGETS[card.arch].shared_bytes // 2 + 512 - kernel.shared_bytes)
        self._function = load(kernel, device, (Params,), more_bytes)
        self._params: dict[tuple[int, ...], Params] = {}  # by the operands, since tensor maps are slow to make

    def __call__(
        self, x: Input, weight: PackedWeight, out: Tensor, offsets: Tensor | None, dependent: bool, workspace: int = 0
    ) -> None:
        upcoming = weight.upcoming
        x, token_scale = (x.codes, x.scales.data_ptr()) if isinstance(x, QuantizedInput) else (x, 0)
        operands = (
            *(x.data_ptr(), x.stride(0), out.data_ptr(), out.stride(0), 0 if offsets is None else offsets.data_ptr()),
            *((0, 0) if upcoming is None else (upcoming.data_ptr(), upcoming.nbytes)),
            *weight.addresses,
            workspace,
            token_scale,
        )
        params = self._params.get(operands) or self._remember(operands)
        self._function.launch(self._grid, params, cluster=self._cluster, dependent=dependent)

    def _remember(self, operands: tuple[int, ...]) -> Params:
        x, x_stride, out, out_stride, offsets, upcoming, upcoming_bytes = operands[:7]
        codes, scales, column_scale, bias, workspace, token_scale = operands[7:]
        (tokens, form), tile, device = self._spec[:2], self._tile, self._device
        if x % 16 or x_stride * tile.input_bytes % 16 or (form.out_features % 8 == 0 and (out % 16 or out_stride % 8)):
            raise ValueError("the rows of x, and of out if N is a multiple of 8, must each start on 16 bytes")
        params = Params.from_buffer_copy(self._constants)
        params.x = tensor_map.map_x(device, x, tokens, x_stride, form, tile, params.tile_tokens)
        params.codes, params.scales = tensor_map.map_weight(device, codes, scales, form, tile)
        if tile.buffers:
            params.staged_out = tensor_map.map_out(device, out, tokens, out_stride, form)
        params.out, params.out_stride, params.offsets = out, out_stride, offsets
        params.column_scale, params.bias, params.workspace = column_scale, bias, workspace
        params.token_scale = token_scale
        params.upcoming, params.upcoming_bytes = upcoming, min(upcoming_bytes, _PREFETCH_BYTES)
        if len(self._params) > _REMEMBERED_OPERANDS:
            self._params.clear()
        self._params[operands] = params
        return params
