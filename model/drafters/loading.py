"""From a drafter's checkpoint to its spec, and from that to a drafter on a device."""

import torch

from ..layers.building import finish_writes
from ..options import Options
from ..spec import ModelSpec, WeightReader
from .checkpoint import DrafterCheckpoint
from .drafter import Drafter, DrafterBuilder


def resolve_drafter(checkpoint: DrafterCheckpoint, target: ModelSpec) -> tuple[ModelSpec, Drafter]:
    """Its spec, and a drafter without weights. Drafts change no result, so it needs no deterministic kernels."""
    options = Options(quantize=checkpoint.quantize, kv_cache_dtype=target.options.kv_cache_dtype)
    with checkpoint.naming_faults():
        spec = ModelSpec(checkpoint, options, target.arch)
        return spec, checkpoint.architecture.build(DrafterBuilder(spec))


def load_drafter(spec: ModelSpec, device: torch.device) -> Drafter:
    checkpoint = spec.checkpoint
    assert isinstance(checkpoint, DrafterCheckpoint)
    with checkpoint.naming_faults():
        drafter = checkpoint.architecture.build(DrafterBuilder(WeightReader(spec, device)))
    finish_writes(device)
    return drafter
