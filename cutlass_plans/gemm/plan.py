"""A plan: one spec, the kernel chosen for it, and its launch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

from ..runtime import tracing
from ..weights.packing import PackedWeight
from .selection import Card, Choice, candidates
from .spec import Spec, check_operands
from .stock.bf16 import StockLaunch
from .tile_launch import TileLaunch
from .tiles import Tile


@dataclass(frozen=True, eq=False)
class Plan:
    """Made by `make_plan`. Executing it allocates nothing and never synchronizes, so a CUDA graph can capture it."""

    spec: Spec
    choice: Choice
    device: torch.device
    _launch: Callable[[Tensor, PackedWeight, Tensor, Tensor | None, bool], None] = field(repr=False)

    def execute(
        self, x: Tensor, weight: PackedWeight, out: Tensor, offsets: Tensor | None = None, dependent: bool = True
    ) -> Tensor:
        """Writes or adds the product to `out`, on the current stream of the plan's device.

        Rows of `x` start on 16 bytes, and so do those of `out` if N is a multiple of 8. Expert e has the rows from
        `offsets[e]` to `offsets[e + 1]`. With `dependent`, the weight is read before the kernel ahead has finished.
        """
        if weight.form != self.spec.form or weight.device != self.device:
            expected = f"{self.spec.form} on {self.device}"
            raise ValueError(f"the weight is {weight.form} on {weight.device}; expected {expected}")
        check_operands(self.spec, x, out, offsets, self.device)
        with tracing.span(self.spec):
            self._launch(x, weight, out, offsets, dependent)
        return out


def make_plan(spec: Spec, device: torch.device | str = "cuda", choice: Choice | None = None) -> Plan:
    """The plan for `spec`, with the best of its `candidates` or with the given one. Compiles its kernel if need be."""
    device = torch.device(device)
    if device.type != "cuda":
        raise ValueError(f"the device is {device}; a plan needs a CUDA device, but `matmul` runs on the CPU too")
    return plan_on(spec, torch.cuda.current_device() if device.index is None else device.index, choice)


@lru_cache(maxsize=4096)
def plan_on(spec: Spec, index: int, choice: Choice | None = None) -> Plan:
    if not 0 < spec.tokens < 1 << 30 or spec.out_dtype not in (torch.bfloat16, torch.float32):
        found = f"{spec.tokens} tokens of {spec.out_dtype}"
        raise ValueError(f"the spec has {found}; expected 1 to 2^30, of bfloat16 or float32")
    possible = candidates(spec, Card.of(index))
    if choice is not None and choice not in possible:
        raise ValueError(f"{choice} cannot run {spec}; expected one of its candidates")
    choice, device = choice or possible[0], torch.device("cuda", index)
    if isinstance(choice.tile, Tile):
        return Plan(spec, choice, device, TileLaunch(spec, choice.tile, choice, index))
    return Plan(spec, choice, device, StockLaunch(spec.accumulate, index))
