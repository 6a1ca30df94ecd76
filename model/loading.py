"""From a checkpoint to the spec of its model, and from that to a decoder on a device."""

import logging
import os
from collections import deque
from difflib import get_close_matches
from itertools import islice

import torch
from tqdm import tqdm

from cutlass_plans.runtime import Kernel
from cutlass_plans.weights import Weight

from .architectures import parts
from .builder import Builder
from .checkpoint import Checkpoint, CheckpointError
from .checkpoint.tensors import own_name
from .choices import target_of
from .decoder import Decoder
from .layers.building import finish_writes
from .options import Options
from .spec import ModelSpec
from .updating import LiveWeights

__all__ = ["Options", "check_values", "decoder_kernels", "load", "load_decoder", "load_live", "load_weight", "resolve"]

_log = logging.getLogger("mirgemm")


def resolve(checkpoint: Checkpoint, options: Options, arch: str | None) -> ModelSpec:
    """The model's spec on a target (None for the CPU). It reads no weight, and refuses options that cannot be met."""
    spec = ModelSpec(checkpoint, options, arch)
    Builder(spec).decoder()
    if checkpoint.reader.cache and options.kv_cache_dtype == "auto":
        message = '%s was calibrated for a quantized KV cache. It runs with a BF16 one, unless kv_cache_dtype is "fp8".'
        _log.warning(message, checkpoint.name)
    return spec


def load(spec: ModelSpec, device: torch.device | str) -> Decoder:
    return load_live(spec, device)[0]


def load_live(spec: ModelSpec, device: torch.device | str) -> tuple[Decoder, LiveWeights]:
    """The decoder, and what can update its weights."""
    device = torch.empty(0, device=device).device  # with its index
    weights = LiveWeights(spec, device)
    layers = len(spec.checkpoint.description.layers)
    try:
        with tqdm(desc="Loading weights", total=layers + 1, unit="layer", leave=False) as progress:
            decoder = Builder(weights).decoder(progress.update)
        finish_writes(device)
        return decoder, weights
    except torch.OutOfMemoryError:
        del weights  # with that, raising outside the handler lets go of what was loaded
    torch.cuda.empty_cache()
    raise ValueError(
        f"There is not enough memory on {device} for {spec.checkpoint.name}: its weights take "
        f"{spec.weight_bytes / 2**30:.1f} GiB, and {torch.cuda.mem_get_info(device)[0] / 2**30:.1f} are free."
    )


def load_decoder(checkpoint: Checkpoint, options: Options, device: torch.device | str) -> Decoder:
    return load(resolve(checkpoint, options, target_of(torch.device(device))), device)


def decoder_kernels(checkpoint: Checkpoint, options: Options, arch: str) -> list[Kernel]:
    return resolve(checkpoint, options, arch).kernels


def load_weight(
    model: str | os.PathLike[str], name: str, *, revision: str | None = None, device: torch.device | str = "cpu"
) -> Weight:
    """The weight of one linear layer of a checkpoint, such as "model.layers.0.self_attn.q_proj", as it is stored."""
    checkpoint, device = Checkpoint.open(model, revision), torch.device(device)
    places = {
        one.name: (group, place, expert, one)
        for group in checkpoint.fused_groups
        for place, matrix in enumerate(group)
        for expert, one in enumerate(matrix.each_expert())
    }
    for tied, stored in ((parts.HEAD, checkpoint.head), (parts.EMBEDDING, checkpoint.embedding)):
        places[tied] = places[stored.name]
    module = own_name(f"{name.removesuffix('.weight')}.").removesuffix(".")
    if module not in places:
        near = get_close_matches(module, places, 1, 0)
        raise CheckpointError(f"{checkpoint.name} has no linear layer {name!r}; the nearest name is {near[0]!r}")
    group, place, expert, one = places[module]
    if checkpoint.tensors.under(one.name):
        return checkpoint.read_matrix(one, device)[0]
    return next(islice(checkpoint.read(group, device), expert, None))[place][0]  # it lies in a stack of experts


def check_values(spec: ModelSpec) -> None:
    """Refuses what loading would, holding one fused group at a time."""
    checkpoint, cpu = spec.checkpoint, torch.device("cpu")
    for vector in parts.vectors(checkpoint.description):
        checkpoint.read_vector(vector, cpu)
    for layer in spec.cache_layers:
        checkpoint.read_cache_scales(layer)
    for group in tqdm(checkpoint.fused_groups, "Checking weights", unit="projection", leave=False, delay=1):
        deque(spec.schemes.read(group, cpu), maxlen=0)
