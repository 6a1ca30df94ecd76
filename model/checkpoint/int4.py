"""What the quantizers' spellings of INT4 share: the size of a layer's groups, and their order."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cutlass_plans.weights import ceil_div

from ..settings import Settings
from .tensors import Module


def declared_group(config: Settings) -> int | None:
    """The config's `group_size`; None for a whole row."""
    group = config.integer("group_size", 128, least=-1)
    if group > 0 and group % 32:
        config.refuse("group_size", "a multiple of 32, or -1 for a whole row")
    return group if group > 0 else None


def group_size(module: Module, scales_key: str, groups: int, declared: Iterable[int | None]) -> int:
    """Of a layer with so many groups. Only the config can tell that the last one is short, so its sizes go first."""
    k = module.shape[1]
    for size in declared:
        if size and ceil_div(k, size) == groups:
            return min(size, k)
    if k % groups or (groups > 1 and k // groups % 32):
        module.refuse(scales_key, f"has {groups} groups for {k} inputs; expected groups of a multiple of 32, or one")
    return k // groups


def group_index(module: Module, key: str, size: int, device: torch.device) -> Tensor | None:
    """The group of each input, if act-order has scattered them."""
    if key not in module:
        return None
    index = module.read(key, device)
    in_order = (torch.arange(module.shape[1], device=device) // size).to(index.dtype)
    if torch.equal(index, in_order) or (index == -1).all():  # -1 is compressed-tensors' mark for "never set"
        return None
    if not torch.equal(index.sort().values, in_order):
        module.refuse(key, f"must give each group {size} inputs")
    return index
