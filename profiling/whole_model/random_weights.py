"""A checkpoint of random weights that exists nowhere: each tensor is drawn on the device when a reader asks for it."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from cutlass_plans.weights import largest_group
from mirgemm.model.architectures import AttentionDescription, Description, describe, parts
from mirgemm.model.checkpoint import Checkpoint, Header
from mirgemm.model.checkpoint.compressed_tensors import quantization_config
from mirgemm.model.drafters import DrafterFiles

E2M1_RMS, INT4_RMS = 2.9, 4.6  # of uniformly random codes
E4M3_STD = 100.0  # as in a normal row whose largest value is 448
EMBEDDING_STD = 8.0  # large embeddings keep tokens' hidden states apart, so that routing spreads over the experts
BIAS_STD = 0.02
DFLASH_LAYERS = 5


class Recipe(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    fill: Callable[[Tensor, Generator], object]


Recipes = Iterator[tuple[str, Recipe]]


class RandomTensors:
    """A `TensorSource`. A tensor's seed is its name, so its values depend on no order of reading."""

    def __init__(self, recipes: Mapping[str, Recipe]) -> None:
        self.recipes = recipes
        self.headers = {name: Header(recipe.dtype, recipe.shape) for name, recipe in recipes.items()}

    def read(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        dtype, shape, fill = self.recipes[name]
        tensor = torch.empty(shape, dtype=dtype, device=device)
        fill(tensor, Generator(tensor.device).manual_seed(zlib.crc32(name.encode())))
        return tensor


def random_checkpoint(config: Mapping[str, Any], format: str, name: str) -> Checkpoint:
    description = describe(config)
    matrices = parts.matrices(description)
    if _stacked(description) and format not in ("bf16", "mxfp4"):
        raise ValueError(f"the format is {format}, but {description.model_type} is stored only in mxfp4 or bf16")
    widths = [matrix.shape[1] for matrix in matrices if matrix.role == "projection"]
    group = 1 if format in ("bf16", "fp8") else largest_group(format, widths)

    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if format != "bf16":
        plain = [matrix.name for matrix in matrices if matrix.role in ("head", "router")]
        scheme = {"quant_method": format} if _stacked(description) else quantization_config(format, group, plain)
        config["quantization_config"] = scheme
    return Checkpoint.in_memory(config, RandomTensors(dict(_recipes(description, format, group))), name=name)


def with_random_mtp(checkpoint: Checkpoint) -> Checkpoint:
    """A random checkpoint with an MTP head too, in BF16 as quantizers leave it."""
    description, source = checkpoint.description, checkpoint.tensors.source
    assert isinstance(source, RandomTensors)
    layer = next(each for each in description.layers if isinstance(each.attention, AttentionDescription))
    own = _drafter(replace(description, layers=(layer,)), 2, "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    recipes = {**source.recipes, **{f"mtp.{name}": recipe for name, recipe in own}}
    return Checkpoint.in_memory(checkpoint.json("config.json"), RandomTensors(recipes), checkpoint.name)


def random_dflash(target: Description) -> DrafterFiles:
    """Of the size of those that are published: Qwen3-8B's layers, at the target's hidden size."""
    sizes = {"hidden_size": target.hidden_size, "intermediate_size": 3 * target.hidden_size}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    taps = [index * len(target.layers) // DFLASH_LAYERS for index in range(DFLASH_LAYERS)]
    config = {"model_type": "qwen3", "vocab_size": target.vocab_size, "num_hidden_layers": DFLASH_LAYERS}
    config |= sizes | heads | {"dflash_config": {"target_layer_ids": taps, "mask_token_id": 0}}
    source = RandomTensors(dict(_drafter(describe(config), len(taps), "hidden_norm")))
    return DrafterFiles("of random weights", lambda file: config if file == "config.json" else {}, lambda _: source)


def _drafter(description: Description, inputs: int, *norms: str) -> Recipes:
    """Its layers, and what joins so many hidden states into one."""
    hidden = description.hidden_size
    for name, recipe in _recipes(description, "bf16", 1):
        if not name.startswith((parts.EMBEDDING, parts.HEAD)):
            yield name.removeprefix("model."), recipe
    yield from _linear(parts.Matrix("fc", (hidden, inputs * hidden)), "bf16", 1)
    for name in norms:
        yield f"{name}.weight", _constant(torch.full([hidden], 1 - description.norm_offset, dtype=torch.bfloat16))


def _stacked(description: Description) -> bool:
    return any(layer.feed_forward.routing and layer.feed_forward.routing.stacked for layer in description.layers)


def _recipes(description: Description, format: str, group: int) -> Recipes:
    for vector in parts.vectors(description):
        if vector.name.endswith(("sinks", "A_log", "dt_bias", "conv1d.weight")):
            yield vector.name, _normal(*vector.stored_shape or [vector.length], std=1)
        else:
            has_offset = vector.name.endswith("weight") and "linear_attn" not in vector.name
            one = 1 - description.norm_offset if has_offset else 1
            yield vector.name, _constant(torch.full([vector.length], one, dtype=torch.bfloat16))

    stacked = _stacked(description)
    for matrix in parts.matrices(description):
        if matrix.role == "embedding":
            yield f"{matrix.name}.weight", _normal(*matrix.shape, std=EMBEDDING_STD)
        elif matrix.experts and stacked:
            yield from _stacked_experts(matrix, format)
        elif matrix.role != "head" or not description.tied_embeddings:
            for one_matrix in matrix.each_expert():
                yield from _linear(one_matrix, format if matrix.role == "projection" and not stacked else "bf16", group)


def _linear(matrix: parts.Matrix, format: str, group: int) -> Recipes:
    """In compressed-tensors' spelling, scaled so that the outputs are as large as the inputs."""
    name, (n, k) = matrix.name, matrix.shape
    std = k**-0.5
    if matrix.bias:
        yield f"{name}.bias", _normal(n, std=BIAS_STD)
    if format == "bf16":
        yield f"{name}.weight", _normal(n, k, std=std)
    elif format == "fp8":
        yield f"{name}.weight", Recipe(torch.float8_e4m3fn, (n, k), _fill_e4m3)
        yield f"{name}.weight_scale", _constant(torch.full([n, 1], std / E4M3_STD, dtype=torch.bfloat16))
    elif format == "int4":
        yield f"{name}.weight_packed", _codes(n, k // 8, dtype=torch.int32)
        yield f"{name}.weight_scale", _normal(n, k // group, std=std / INT4_RMS)
        yield f"{name}.weight_shape", _constant(torch.tensor([n, k]))
    elif format == "mxfp4":
        yield f"{name}.weight_packed", _codes(n, k // 2)
        yield f"{name}.weight_scale", _exponents(n, k // group, std=std)
    else:
        yield f"{name}.weight_packed", _codes(n, k // 2)
        yield f"{name}.weight_scale", Recipe(torch.float8_e4m3fn, (n, k // group), _fill_around_128)
        yield f"{name}.weight_global_scale", _constant(torch.tensor([E2M1_RMS * 128 / std]))


def _stacked_experts(matrix: parts.Matrix, format: str) -> Recipes:
    prefix, _, projection = matrix.name.partition("*.")
    experts, (n, k) = matrix.experts, matrix.shape
    if projection == "up_proj":
        return
    name, n = (f"{prefix}gate_up_proj", 2 * n) if projection == "gate_proj" else (prefix + projection, n)
    yield f"{name}_bias", _normal(experts, n, std=BIAS_STD)
    if format == "bf16":
        yield name, _normal(experts, k, n, std=k**-0.5)
    else:
        yield f"{name}_blocks", _codes(experts, n, k // 32, 16)
        yield f"{name}_scales", _exponents(experts, n, k // 32, std=k**-0.5)


def _normal(*shape: int, std: float) -> Recipe:
    return Recipe(torch.bfloat16, shape, lambda tensor, generator: tensor.normal_(0, std, generator=generator))


def _constant(value: Tensor) -> Recipe:
    return Recipe(value.dtype, tuple(value.shape), lambda tensor, _: tensor.copy_(value))


def _codes(*shape: int, dtype: torch.dtype = torch.uint8) -> Recipe:
    return Recipe(dtype, shape, lambda tensor, generator: tensor.view(torch.uint8).random_(256, generator=generator))


def _exponents(*shape: int, std: float) -> Recipe:
    """Two neighbouring E8M0 scales. The RMS of 1 and 2 is the root of 2.5."""
    low = 127 + round(math.log2(std / E2M1_RMS / math.sqrt(2.5)))
    return Recipe(torch.uint8, shape, lambda tensor, generator: tensor.random_(low, low + 2, generator=generator))


def _fill_e4m3(tensor: Tensor, generator: Generator) -> Tensor:
    values = torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, E4M3_STD, generator=generator)
    return tensor.copy_(values.clamp_(-448, 448))


def _fill_around_128(tensor: Tensor, generator: Generator) -> Tensor:
    return tensor.copy_(torch.empty_like(tensor, dtype=torch.float32).uniform_(64, 192, generator=generator))
