"""A plan: one spec, the kernel chosen for it, and its launch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..runtime import tracing
from ..weights.packing import PackedWeight
from .selection import Card, Choice, candidates
from .spec import Input, Spec, check_operands
from .stock.epilogue import SeparateEpilogue
from .stock.launch import StockLaunch
from .tile_launch import TileLaunch
from .tiles import Tile


@dataclass(frozen=True, eq=False)
class Plan:
    """Made by `make_plan`. Executing it allocates nothing and never synchronizes, so a CUDA graph can capture it."""

    spec: Spec
    choice: Choice
    device: torch.device
    _launch: Callable[[Any, PackedWeight, Tensor, Tensor | None, bool], None] = field(repr=False)
    _epilogue: SeparateEpilogue | None = field(default=None, repr=False)
    workspace_bytes: int = 0  # that `execute` must be lent. Plans with BF16 inputs need none.

    def execute(
        self,
        x: Input,
        weight: PackedWeight,
        out: Tensor,
        offsets: Tensor | None = None,
        dependent: bool = True,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """Writes or adds the result to `out`, on the current stream of the plan's device.

        Rows of `x` start on 16 bytes, and so do those of `out` if N is a multiple of 8. Expert e has the tokens from
        `offsets[e]` to `offsets[e + 1]`. With `dependent` the launch uses PDL, and reads the weight before earlier
        kernels have finished. `workspace` is a uint8 tensor of at least `workspace_bytes`.
        """
        spec = self.spec
        if weight.form != spec.form or weight.device != self.device:
            raise ValueError(f"the weight is {weight.form} on {weight.device}; expected {spec.form} on {self.device}")
        check_operands(spec, x, out, offsets, self.device)
        with tracing.span(spec):
            if self._epilogue is None:
                self._launch(x, weight, out, offsets, dependent)
            else:
                sums = self._epilogue.sums_in(workspace, self.device)
                self._launch(x, weight, sums, offsets, dependent)
                self._epilogue(sums, out)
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
    if not possible:
        raise ValueError(f"no kernel for {Card.of(index).arch} can run {spec}")
    if choice is not None and choice not in possible:
        raise ValueError(f"{choice} cannot run {spec}; expected one of its candidates")
    choice, device = choice or possible[0], torch.device("cuda", index)
    if isinstance(choice.tile, Tile):
        return Plan(spec, choice, device, TileLaunch(spec, choice.tile, choice, index))
    if not SeparateEpilogue.is_needed(spec):
        return Plan(spec, choice, device, StockLaunch(choice.tile, spec.accumulate, index))
    epilogue = SeparateEpilogue(spec)
    return Plan(spec, choice, device, StockLaunch(choice.tile, False, index), epilogue, epilogue.workspace_bytes)
