"""Puts our `Linear` in the place of a PyTorch model's own."""

import logging
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from cutlass_plans.weights import FP4_GROUP, INT4_GROUPS, QUANTIZABLE, Weight
from cutlass_plans.weights import quantize as quantized

from ..checkpoint.patterns import matches
from ..choices import checked_choice
from .linear import Linear

Model = TypeVar("Model", bound=torch.nn.Module)
_log = logging.getLogger("mirgemm")


class SwappedLinear(Linear):
    """Models ask their layers' `weight` for its type and device. This one has those, and no elements."""

    def __init__(
        self, weight: Weight | Tensor, bias: Tensor | None, like: Tensor, activations: str, deterministic: bool
    ) -> None:
        super().__init__(weight, bias, activations, deterministic)
        self.register_buffer("weight", like.new_empty(0), persistent=False)

    @property
    def bias(self) -> Tensor | None:
        """For models that add it themselves, or ask whether there is one."""
        bias = self._projection.gemms[0].weight.bias
        return None if bias is None else bias[: self._widths[0]].to(self.get_buffer("weight").dtype)


def swap_linears(
    model: Model,
    quantize: str | None = None,
    *,
    ignore: Sequence[str] = ("lm_head", "gate", "router"),
    activations: str = "auto",
    deterministic: bool = False,
) -> Model:
    """Replaces, in place, each `torch.nn.Linear` and each `Conv1D` of transformers, and returns the model.

    With `quantize` (a format of `quantize`) the weights are quantized, but for those whose K the format cannot
    hold, which become BF16. Layers that `ignore` matches (names, globs or `re:` patterns) are left as they are, and so
    are those that share their weight with an embedding. With `activations="fp8"` the quantized ones take FP8 inputs.
    """
    format = None if quantize is None else checked_choice("quantize", quantize, QUANTIZABLE)
    activations = checked_choice("activations", activations, ("auto", "bf16", "fp8"))
    if activations == "fp8" and format is None:
        raise ValueError('activations is "fp8", which needs quantized weights. Add quantize="fp8".')
    patterns = [ignore] if isinstance(ignore, str) else ignore
    tied = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    places: dict[torch.nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        # Not their subclasses, which do more, or whose owners read the weight themselves.
        if name and (type(module) is torch.nn.Linear or type(module).__name__ == "Conv1D"):
            if id(module.weight) in tied or matches(patterns, name):
                continue
            if module.weight.is_meta:
                raise ValueError(f"{name} is on the meta device; expected a model whose weights are loaded")
            places.setdefault(module, []).append(name)
    while places:  # each old weight is freed before the next is packed
        module, names = places.popitem()
        swapped = _swapped(module, format, activations, deterministic)
        for name in names:
            model.set_submodule(name, swapped)
    stacks = [name for name, p in model.named_parameters() if p.dim() > 2 and ".experts." in f".{name}"]
    if stacks := [name for name in stacks if not matches(patterns, name.rpartition(".")[0])]:
        _log.warning(
            "%d tensors of stacked experts, such as %s, are not linear layers, and stay as they are. "
            "mirgemm.LLM runs and quantizes them.", len(stacks), stacks[0],
        )  # fmt: skip
    return model


def _swapped(module: torch.nn.Module, format: str | None, activations: str, deterministic: bool) -> SwappedLinear:
    dense = module.get_parameter("weight").detach()
    dense = dense if isinstance(module, torch.nn.Linear) else dense.T
    fits = format == "fp8" or (format and dense.shape[1] % FP4_GROUP.get(format, min(INT4_GROUPS)) == 0)
    weight, activations = (quantized(dense, format), activations) if format and fits else (dense, "auto")
    return SwappedLinear(weight, getattr(module, "bias", None), dense, activations, deterministic)
