"""A plan: one spec, the kernel chosen for it, and its launch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..runtime import tracing
from ..weights.packing import PackedWeight
from .selection import Card, Choice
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
    _launch: Callable[..., None] = field(repr=False)
    _epilogue: SeparateEpilogue | None = field(default=None, repr=False)
    workspace_bytes: int = 0  # that `execute` should be lent
    _without_workspace: "Plan | None" = field(default=None, repr=False)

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
        kernels have finished. `workspace` is a uint8 tensor of at least `workspace_bytes`, with any contents. Lent
        none, a plan with BF16 or FP8 inputs runs the best choice that needs none.
        """
        spec = self.spec
        if weight.form != spec.form or weight.device != self.device:
            raise ValueError(f"the weight is {weight.form} on {weight.device}; expected {spec.form} on {self.device}")
        check_operands(spec, x, out, offsets, self.device)
        if workspace is None and self._without_workspace:
            return self._without_workspace.execute(x, weight, out, offsets, dependent)
        with tracing.span(spec):
            if not self.workspace_bytes:
                self._launch(x, weight, out, offsets, dependent)
            elif self._epilogue is None:
                self._launch(x, weight, out, offsets, dependent, self._checked(workspace).data_ptr())
            else:
                sums = self._epilogue.sums_in(self._checked(workspace))
                self._launch(x, weight, sums, offsets, dependent)
                self._epilogue(sums, out)
        return out

    def _checked(self, workspace: Tensor | None) -> Tensor:
        size, device = self.workspace_bytes, self.device
        if (
            workspace is not None
            and (workspace.dtype, workspace.device, workspace.stride()) == (torch.uint8, device, (1,))
            and len(workspace) >= size
            and workspace.data_ptr() % 16 == 0
        ):
            return workspace
        raise ValueError(f"this plan needs a workspace: {size} or more uint8 on {device}, that start on 16 bytes")


def build_plan(spec: Spec, choice: Choice, index: int, card: Card | None = None) -> Plan:
    """Loads the chosen kernel, untried. A persistent grid fills `card`, which is the device's own by default."""
    device = torch.device("cuda", index)
    if isinstance(choice.tile, Tile):
        launch = TileLaunch(spec, choice.tile, choice, index, card or Card.of(index))
        return Plan(spec, choice, device, launch, None, choice.tile.workspace_bytes(choice.stream_k))
    if not SeparateEpilogue.is_needed(spec):
        return Plan(spec, choice, device, StockLaunch(choice.tile, spec.accumulate, index))
    epilogue = SeparateEpilogue(spec)
    return Plan(spec, choice, device, StockLaunch(choice.tile, False, index), epilogue, epilogue.workspace_bytes)
