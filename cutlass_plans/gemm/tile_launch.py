"""Launches one of our kernels for a spec: its grid, and `Params` of csrc/params.cuh."""

import torch
from torch import Tensor

from ..runtime.launch import load
from ..weights.encoding import Gate, ceil_div
from ..weights.packing import PackedWeight
from . import tensor_map
from .kernel import GemmKernel
from .selection import Card, Choice
from .spec import Spec
from .tiles import Tile

_PARAMS = ("128s128s128s128s5Pq16i4f",)
_BAND_TOKENS = 2048  # with the rows that run beside them, they stay in L2
_PIECE = 4096  # bytes, as in csrc/producer.cuh
_MOST_PIECES = 2048  # of an upcoming weight. More can hold up the kernels between the two products.
_REMEMBERED_OPERANDS = 1024


class TileLaunch:
    def __init__(self, spec: Spec, tile: Tile, choice: Choice, device: int) -> None:
        tokens, form, card = spec.tokens, spec.form, Card.of(device)
        row_units = ceil_div(form.rows, tile.rows * tile.pair)
        token_tiles, band = ceil_div(tokens, tile.tokens), _BAND_TOKENS // tile.tokens
        if form.experts:  # each may end with a tile that is not full. Unused tiles must come last.
            token_tiles, band = min(tokens, tokens // tile.tokens + form.experts), 1
        clusters = row_units * token_tiles
        if tile.persistent:
            clusters = min(clusters, card.multiprocessors * tile.blocks // tile.pair)

        self._spec, self._tile, self._device = spec, tile, device
        self._cluster = choice.split * tile.pair
        self._grid = (clusters * self._cluster, 1, 1)
        self._constants = (
            *(tokens, form.out_features, form.rows, form.experts, form.steps, choice.segment_steps, choice.split),
            *(row_units, token_tiles, min(band, token_tiles)),
            *(form.experts > 0 and not spec.settled, tensor_map.is_stepwise(form, tile)),
            *(spec.accumulate, spec.out_dtype == torch.float32, form.gate is not None, *(form.gate or Gate())),
        )
        self._function = load(GemmKernel(form.encoding, tile, card.arch), device, _PARAMS)
        self._maps: dict[tuple[int, ...], tuple[bytes, ...]] = {}

    def __call__(self, x: Tensor, weight: PackedWeight, out: Tensor, offsets: Tensor | None, dependent: bool) -> None:
        codes, scales, column_scale, bias = weight.addresses
        operands = (x.data_ptr(), x.stride(0), codes, scales, out.data_ptr(), out.stride(0))
        maps = self._maps.get(operands) or self._map(*operands)
        upcoming, pieces = 0, 0
        if weight.upcoming is not None:
            upcoming, pieces = weight.upcoming.data_ptr(), min(weight.upcoming.nbytes // _PIECE, _MOST_PIECES)
        pointers = (operands[4], column_scale, bias, 0 if offsets is None else offsets.data_ptr(), upcoming)
        arguments = (*maps, *pointers, operands[5], pieces, *self._constants)
        self._function.launch(self._grid, *arguments, cluster=self._cluster, dependent=dependent)

    def _map(self, *operands: int) -> tuple[bytes, ...]:
        x, x_stride, codes, scales, out, out_stride = operands
        (tokens, form), tile, device = self._spec[:2], self._tile, self._device
        if x % 16 or x_stride % 8 or (form.out_features % 8 == 0 and (out % 16 or out_stride % 8)):
            raise ValueError("the rows of x, and of out if N is a multiple of 8, must each start on 16 bytes")
        if len(self._maps) > _REMEMBERED_OPERANDS:
            self._maps.clear()
        maps = self._maps[operands] = (
            tensor_map.map_x(device, x, tokens, x_stride, form, tile),
            *tensor_map.map_weight(device, codes, scales, form, tile),
            tensor_map.map_out(device, out, tokens, out_stride, form) if tile.buffers else tensor_map.UNUSED,
        )
        return maps
