"""What the public modules share: a projection whose tensors are buffers, so that it moves, saves and compiles."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling

from cutlass_plans.gemm import gemm_kernels
from cutlass_plans.runtime.launch import preload
from cutlass_plans.weights import FP4_GROUP, Gate, Weight

from ..choices import ACTIVATIONS, check_fp8_target, checked_choice, has_fp4_cores, target_of
from ..errors import ActivationsError
from ..layers.building import FusedShard, build_projection, finish_writes, has_input_scale
from ..layers.projection import Projection
from .flat import OPERANDS, flatten
from .operator import project, projection_of

_INPUT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class PackedModule(torch.nn.Module):
    def __init__(
        self,
        weights: Sequence[Weight | Tensor],
        biases: Sequence[Tensor | None] | None,
        gate: Gate | None,
        activations: str,
        deterministic: bool,
    ) -> None:
        super().__init__()
        self.activations = checked_choice("activations", activations, ACTIVATIONS)
        self.deterministic = bool(deterministic)
        projection = build_projection(_fused_shards(weights, biases, self.activations), gate)
        self.in_features, self._widths = projection.in_features, projection.widths
        self._names = [f"{name}_{index}" for index in range(len(projection.gemms)) for name in OPERANDS]
        self._shards = [gemm.shards for gemm in projection.gemms]
        self._place(projection)

    def extra_repr(self) -> str:
        formats = "+".join(gemm.weight.form.encoding.name for gemm in self._projection.gemms)
        flags = (
            f", activations={self.activations}" * (self.activations != "auto") + ", deterministic" * self.deterministic
        )
        return f"{self.in_features} -> {', '.join(map(str, self._widths))}, {formats}{flags}"

    def _results(self, x: Tensor, norm_weight: Tensor | None = None, eps: float = 0.0) -> list[Tensor]:
        """As `project`, with x's leading axes."""
        shape, codes = x.shape, self._buffers["codes_0"]
        assert codes is not None
        if not shape or shape[-1] != self.in_features or x.dtype not in _INPUT_TYPES or x.device != codes.device:
            raise ValueError(
                f"x is {x.dtype} {list(shape)} on {x.device}; expected bfloat16, float16 or float32 "
                f"[..., {self.in_features}] on {codes.device}"
            )
        rows = x if len(shape) == 2 else x.reshape(-1, self.in_features)
        if is_compiling():  # which would trace a backward pass at once
            results = self._dispatch(rows.detach(), norm_weight, eps)
        elif type(x) is not Tensor or x.requires_grad or x.is_meta or _len_torch_dispatch_stack():
            results = self._dispatch(rows, norm_weight, eps)
        else:  # nothing is watching, and the dispatcher would cost as much as the launch
            if codes is not self._codes or self.deterministic != self._projection.deterministic:
                self._refresh()
            results = project(self._projection, rows, norm_weight, eps)
        return results if len(shape) == 2 else [result.view(*shape[:-1], result.shape[1]) for result in results]

    def _dispatch(self, x: Tensor, norm_weight: Tensor | None, eps: float) -> list[Tensor]:
        operands = [self._buffers[name] for name in self._names]
        return torch.ops.mirgemm.project(x, operands, self._layout, norm_weight, eps, self.deterministic)

    def _place(self, projection: Projection) -> None:
        """Takes the activations and the layout that suit the projection's device, and its tensors as buffers."""
        device = projection.gemms[0].weight.codes.device
        arch = target_of(device)
        if self.activations == "fp8":
            check_fp8_target(arch)
        automatic = self.activations == "auto" and has_fp4_cores(arch)
        gemms = tuple(
            p.with_activations(
                p.input.fp4 is not None if self.activations == "fp4" else automatic and p.input.scale is not None, arch
            )
            for p in projection.gemms
        )
        operands, self._layout = flatten(replace(projection, gemms=gemms))
        for name, operand in zip(self._names, operands, strict=True):
            self.register_buffer(name, operand)
        self._refresh()
        if arch:  # now, so that no later token count waits for a compiler
            preload(kernel for gemm in gemms for kernel in gemm_kernels(gemm.weight.form, arch, self.deterministic))

    def _refresh(self) -> None:
        self._codes = self._buffers["codes_0"]
        assert self._codes is not None
        self._projection = projection_of(
            [self._buffers[name] for name in self._names], self._layout, self.deterministic
        )
        finish_writes(self._codes.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)  # `module.type(...)` casts even integers
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        super()._apply(moved, recurse)
        if self._buffers["codes_0"] is not self._codes:
            self._refresh()
            self._place(self._projection)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key not in ("_projection", "_codes")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._refresh()

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}layout"] = torch.tensor(list(self._layout.encode()), dtype=torch.uint8)

    def _load_from_state_dict(
        self,
        state: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Packed tensors of equal shapes may mean different things, so none is copied unless the layouts agree."""
        key = f"{prefix}layout"
        if key not in state:
            missing.append(key)
        found = bytes(state[key].to(torch.uint8).tolist()).decode(errors="replace") if key in state else "missing"
        if found != self._layout and (key in state or any(prefix + name in state for name in self._names)):
            errors.append(f"{key} is {found}; expected {self._layout}")
            return
        others = {name: tensor for name, tensor in state.items() if name != key}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        self._refresh()


def _fused_shards(
    given: Sequence[Weight | Tensor], biases: Sequence[Tensor | None] | None, activations: str
) -> list[FusedShard]:
    if not all(isinstance(weight, Weight | Tensor) for weight in given):
        raise ValueError(f"the weights are {[type(weight).__name__ for weight in given]}; expected Weights or tensors")
    weights = [weight if isinstance(weight, Weight) else Weight.dense(weight) for weight in given]
    if len({(weight.shape[1], weight.device) for weight in weights}) != 1:
        raise ValueError(f"the weights are {weights}; expected at least one, and all of one K and on one device")
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        raise ValueError(f"there are {len(biases)} biases; expected one, or None, for each of {len(weights)} weights")
    fp4: Collection[str] = ()  # the formats whose inputs are quantized
    if activations == "fp4":
        _check_fp4(weights)
        fp4 = FP4_GROUP
    elif activations == "fp8" and all(weight.format == "bf16" for weight in weights):
        raise ActivationsError(f'activations is "fp8", but the weights are {weights}; expected a quantized one')
    elif activations == "auto" and has_fp4_cores(target_of(weights[0].device)):
        scales = {w.input_scale if has_input_scale(w) else None for w in weights if w.format == "nvfp4"}
        fp4 = ["nvfp4"] if len(scales) == 1 and None not in scales else []  # as `_place` would, without repacking
    return [
        FusedShard([w], [b], w.format in fp4, activations == "fp8" and w.format != "bf16")
        for w, b in zip(weights, biases, strict=True)
    ]


def _check_fp4(weights: Sequence[Weight]) -> None:
    if not any(weight.format in FP4_GROUP for weight in weights):
        raise ActivationsError(f'activations is "fp4", but the weights are {list(weights)}; expected nvfp4 or mxfp4')
    nvfp4 = [weight for weight in weights if weight.format == "nvfp4"]
    for weight in nvfp4:
        if not has_input_scale(weight):
            raise ActivationsError(
                f'activations is "fp4", but the input_scale of {weight} is {weight.input_scale}; expected the input '
                "scale that calibration stores in a W4A4 checkpoint"
            )
    if len({weight.input_scale for weight in nvfp4}) > 1:
        scales = [weight.input_scale for weight in nvfp4]
        raise ActivationsError(f"the weights' input scales are {scales}; FP4 activations need one input_scale for all")
