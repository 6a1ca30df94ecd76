"""RoPE's frequencies, from either of the ways in which transformers has spelled them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..settings import Settings
from .description import QueryScaling, Rope


def describe_rope(config: Settings, head_dim: int, layer_type: str | None = None) -> Rope:
    """`layer_type` is given for the families that have a RoPE for each."""
    rope = _parameters(config, layer_type)
    kind = rope.choice("type" if "type" in rope and "rope_type" not in rope else "rope_type", _KINDS, "default")
    share = rope.positive("partial_rotary_factor", 1.0)
    turning = int(share * head_dim)
    if not 2 <= turning <= head_dim:
        rope.refuse("partial_rotary_factor", f"a share of the head's {head_dim} features")
    if rope.positive("rope_theta") <= 1:
        rope.refuse("rope_theta", "a number above 1")
    span = head_dim if kind == "proportional" else turning
    # In float32, as in transformers: a far position magnifies the last bit of a frequency.
    frequencies = 1.0 / rope.positive("rope_theta") ** (torch.arange(0, span, 2, dtype=torch.float32) / span)
    if kind == "proportional":
        frequencies[turning // 2 :] = 0
    frequencies, scale = _KINDS[kind](rope, frequencies)
    return Rope(tuple(frequencies.tolist()), scale)


def describe_query_scaling(config: Settings) -> QueryScaling | None:
    rope = _parameters(config, None)
    if not rope.get("llama_4_scaling_beta"):
        return None
    return QueryScaling(rope.positive("llama_4_scaling_beta"), rope.integer("original_max_position_embeddings"))


def context_length(config: Settings) -> int:
    """YaRN is turned on by adding it to a config whose `max_position_embeddings` stays as it was."""
    rope, stated = _parameters(config, None), config.integer("max_position_embeddings")
    if str(rope.get("rope_type", rope.get("type"))).lower() != "yarn":
        return stated
    return max(stated, int(rope.positive("factor", 1.0) * rope.integer("original_max_position_embeddings")))


def _parameters(config: Settings, layer_type: str | None) -> Settings:
    rope, theta = config.section("rope_parameters"), config.get("rope_theta")
    if layer_type is not None:
        rope = rope.section(layer_type)
    if layer_type == "sliding_attention":
        theta = config.get("rope_local_base_freq", 10_000.0)
    elif config.get("rope_scaling"):
        # Someone who adds the old key to a new file means to keep its base.
        rope, theta = config.section("rope_scaling"), rope.get("rope_theta", theta)
    inherited = {key: config.get(key) for key in ("partial_rotary_factor", "max_position_embeddings")}
    original = config.get("original_max_position_embeddings", config.get("max_position_embeddings"))
    return rope.with_defaults(inherited | {"rope_theta": theta, "original_max_position_embeddings": original})


def _llama3(rope: Settings, frequencies: Tensor) -> tuple[Tensor, float]:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        rope.refuse("high_freq_factor", f"at least low_freq_factor, {low}")
    turns = rope.integer("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    return torch.lerp(frequencies / rope.positive("factor"), frequencies, kept), 1.0


def _yarn(rope: Settings, frequencies: Tensor) -> tuple[Tensor, float]:
    pairs, original = len(frequencies), rope.integer("original_max_position_embeddings")
    factor = rope.positive("factor", rope.integer("max_position_embeddings") / original)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(rope.positive("rope_theta"))

    def magnitude(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.positive("beta_fast", 32)), pair_that_turns(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)
    scale = magnitude()
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = magnitude(rope.positive("mscale")) / magnitude(rope.positive("mscale_all_dim"))
    return torch.lerp(frequencies, frequencies / factor, slowed), rope.positive("attention_factor", scale)


_KINDS: dict[str, Callable[[Settings, Tensor], tuple[Tensor, float]]] = {
    "default": lambda rope, frequencies: (frequencies, 1.0),
    "linear": lambda rope, frequencies: (frequencies / rope.positive("factor"), 1.0),
    "proportional": lambda rope, frequencies: (frequencies / rope.positive("factor", 1.0), 1.0),
    # Dynamic NTK scaling begins past max_position_embeddings, which no request reaches.
    "dynamic": lambda rope, frequencies: (frequencies, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
