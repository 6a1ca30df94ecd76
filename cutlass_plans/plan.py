"""A plan: one spec, the kernel chosen for it, and its launch."""

from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from . import tensor_map, tracing
from .encoding import Gate, ceil_div
from .kernel import GemmKernel
from .launch import Function, load
from .packing import PackedWeight
from .selection import Card, Choice, candidates
from .spec import Spec

_PARAMS = ("128s128s128s128s4Pq15i4f",)  # `Params` of csrc/params.cuh
_BAND_TOKENS = 2048  # with the rows that run beside them, they stay in L2
PREFETCH_STAGES = 0


@dataclass(frozen=True, eq=False)
class Plan:
    """Made by `make_plan`. Executing it allocates nothing and never synchronizes, so a CUDA graph can capture it."""

    spec: Spec
    choice: Choice
    device: torch.device
    _function: Function = field(repr=False)
    _blocks: int = field(repr=False)
    _constants: tuple[float, ...] = field(repr=False)
    _maps: dict[tuple[int, ...], tuple[bytes, ...]] = field(default_factory=dict, repr=False)

    def execute(
        self, x: Tensor, weight: PackedWeight, out: Tensor, offsets: Tensor | None = None, dependent: bool = True
    ) -> Tensor:
        """Writes or adds the product to `out`, on the current stream of the plan's device.

        Rows of `x` start on 16 bytes, and so do those of `out` if N is a multiple of 8. Expert e has the rows from
        `offsets[e]` to `offsets[e + 1]`. With `dependent`, the weight is read before the kernel ahead has finished.
        """
        self._check(x, weight, out, offsets)
        codes, scales, column_scale, bias = weight.addresses
        operands = (x.data_ptr(), x.stride(0), codes, scales, out.data_ptr(), out.stride(0))
        maps = self._maps.get(operands) or self._map(*operands)
        pointers = (operands[4], column_scale, bias, 0 if offsets is None else offsets.data_ptr(), operands[5])
        with tracing.span(self.spec):
            self._function.launch(
                (self._blocks, 1, 1),
                *maps,
                *pointers,
                *self._constants,
                cluster=self.choice.split * self.choice.tile.pair,
                dependent=dependent,
            )
        return out

    def _check(self, x: Tensor, weight: PackedWeight, out: Tensor, offsets: Tensor | None) -> None:
        tokens, form, out_dtype = self.spec[:3]
        if weight.form != form or weight.device != self.device:
            raise ValueError(f"the weight is {weight.form} on {weight.device}; expected {form} on {self.device}")
        _expect("x", x, (tokens, form.in_features), torch.bfloat16, self.device)
        _expect("out", out, (tokens, form.out_features), out_dtype, self.device)
        if (offsets is None) != (form.experts == 0):
            raise ValueError(f"the weight has {form.experts} experts; offsets must be given exactly if it has any")
        if offsets is not None:
            _expect("offsets", offsets, (form.experts + 1,), torch.int32, self.device)

    def _map(self, *operands: int) -> tuple[bytes, ...]:
        x, x_stride, codes, scales, out, out_stride = operands
        (tokens, form), tile, device = self.spec[:2], self.choice.tile, self.device.index
        if x % 16 or x_stride % 8 or (form.out_features % 8 == 0 and (out % 16 or out_stride % 8)):
            raise ValueError("the rows of x, and of out if N is a multiple of 8, must each start on 16 bytes")
        if len(self._maps) > 1024:
            self._maps.clear()
        maps = self._maps[operands] = (
            tensor_map.map_x(device, x, tokens, x_stride, form, tile),
            *tensor_map.map_weight(device, codes, scales, form, tile),
            tensor_map.map_out(device, out, tokens, out_stride, form) if tile.buffers else tensor_map.UNUSED,
        )
        return maps


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} is {found}; expected {dtype} {list(shape)} on {device}")
    if tensor.stride(-1) != 1 and shape[-1] > 1:
        raise ValueError(f"{name} has strides {tensor.stride()}; expected 1 along its last axis")


def make_plan(spec: Spec, device: torch.device | str = "cuda", choice: Choice | None = None) -> Plan:
    """The plan for `spec`, with the best of its `candidates` or with the given one. Compiles its kernel if need be."""
    device = torch.device(device)
    if device.type != "cuda":
        raise ValueError(f"the device is {device}; a plan needs a CUDA device, but `matmul` runs on the CPU too")
    return plan_on(spec, torch.cuda.current_device() if device.index is None else device.index, choice)


@lru_cache(maxsize=4096)
def plan_on(spec: Spec, index: int, choice: Choice | None = None) -> Plan:
    tokens, form, card = spec.tokens, spec.form, Card.of(index)
    if not 0 < tokens < 1 << 30 or spec.out_dtype not in (torch.bfloat16, torch.float32):
        raise ValueError(f"the spec has {tokens} tokens of {spec.out_dtype}; expected 1 to 2^30, of bfloat16 or float32")
    possible = candidates(spec, card)
    if choice is not None and choice not in possible:
        raise ValueError(f"{choice} cannot run {spec}; expected one of its candidates")
    choice = choice or possible[0]
    tile = choice.tile

    row_units = ceil_div(form.rows, tile.rows * tile.pair)
    token_tiles, band = ceil_div(tokens, tile.tokens), _BAND_TOKENS // tile.tokens
    if form.experts:  # each may end with a tile that is not full. Unused tiles must come last.
        token_tiles, band = min(tokens, tokens // tile.tokens + form.experts), 1
    clusters = row_units * token_tiles
    if tile.buffers:
        clusters = min(clusters, card.multiprocessors // tile.pair)
    constants = (
        *(tokens, form.out_features, form.rows, form.experts, form.steps, choice.segment_steps, choice.split),
        *(row_units, token_tiles, min(band, token_tiles), PREFETCH_STAGES, tensor_map.is_stepwise(form, tile)),
        *(spec.accumulate, spec.out_dtype == torch.float32, form.gate is not None, *(form.gate or Gate())),
    )
    function = load(GemmKernel(form.encoding, tile, card.arch), index, _PARAMS)
    return Plan(spec, choice, torch.device("cuda", index), function, clusters * choice.split * tile.pair, constants)
