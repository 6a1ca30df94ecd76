"""From a drafter's checkpoint to its spec, and from that to a drafter on a device."""

import torch

from ..checkpoint import PLAIN
from ..layers.building import finish_writes
from ..options import Options
from ..spec import ModelSpec, WeightReader
from .checkpoint import DrafterCheckpoint
from .drafter import Drafter, DrafterBuilder


def resolve_drafter(checkpoint: DrafterCheckpoint, target: ModelSpec) -> tuple[ModelSpec, Drafter]:
    """Its spec, and a drafter without weights. Drafts change no result, so it needs no deterministic kernels."""
    with checkpoint.naming_faults():
        activations, cache = target.options.activations, target.options.kv_cache_dtype
        if activations == "fp4" or (activations == "fp8" and not _is_quantized(checkpoint)):
            activations = "auto"  # what suits the target's weights may be impossible with the drafter's
        options = Options(checkpoint.quantize, activations, kv_cache_dtype=cache, head_only=checkpoint.head_only)
        spec = ModelSpec(checkpoint, options, target.arch)
        return spec, checkpoint.architecture.build(DrafterBuilder(spec))


def load_drafter(spec: ModelSpec, device: torch.device) -> Drafter:
    checkpoint = spec.checkpoint
    assert isinstance(checkpoint, DrafterCheckpoint)
    with checkpoint.naming_faults():
        drafter = checkpoint.architecture.build(DrafterBuilder(WeightReader(spec, device)))
    finish_writes(device)
    return drafter


def _is_quantized(checkpoint: DrafterCheckpoint) -> bool:
    projections = (matrix for group in checkpoint.fused_groups for matrix in group if matrix.role == "projection")
    return bool(checkpoint.quantize) or any(PLAIN not in checkpoint.schemes(matrix) for matrix in projections)
