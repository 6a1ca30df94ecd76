"""From a config.json to a description."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from ..settings import Settings
from .description import AttentionDescription, Description, FeedForwardDescription, LayerDescription, Routing
from .families import FAMILIES, WRAPPERS, Family
from .rope import context_length, describe_rope

MAX_LAYERS = 1024
MAX_EXPERTS = 1024
MAX_HEAD_DIM = 512

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ACTIVATIONS: dict[str, Literal["silu", "gelu"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
}
_PER_LAYER_KEYS = ("head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size", "sliding_window")


def describe(config_json: Mapping[str, Any]) -> Description:
    """The text model of a parsed config.json. What would change its logits and is not supported is refused."""
    model_type, config = _text_config(Settings(config_json))
    family = FAMILIES[model_type]
    config = config.with_defaults(family.defaults)
    for key, feature in family.unsupported.items():
        config.forbid(key, feature)
    if config.get("use_bidirectional_attention") != "vision":
        config.forbid("use_bidirectional_attention", "attention to later tokens")
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "true")

    hidden_size = config.integer("hidden_size")
    layers = []
    for index, layer_type in enumerate(_layer_types(family, config)):
        layer = _layer_config(family, config, index, layer_type)
        layers.append(LayerDescription(_attention(family, layer, layer_type), _feed_forward(family, layer, index)))
    capped = family.logit_cap and "final_logit_softcapping" in config
    return Description(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        max_positions=context_length(config),
        layers=tuple(layers),
        norm_eps=config.positive("rms_norm_eps"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        norm_offset=family.norm_offset,
        output_norms=family.output_norms,
        layer_scalars=family.layer_scalars,
        # Gemma was trained with this factor rounded to BF16.
        embedding_scale=torch.tensor(hidden_size**0.5).bfloat16().item() if family.scaled_embeddings else 1.0,
        logit_cap=config.positive("final_logit_softcapping") if capped else None,
    )


def _text_config(config: Settings) -> tuple[str, Settings]:
    model_type = config.choice("model_type", [*FAMILIES, *WRAPPERS])
    if any("Classification" in name or "Reward" in name for name in config.items("architectures", str)):
        config.refuse("architectures", "a model that generates text")
    if model_type not in WRAPPERS:
        return model_type, config
    text = config.section("text_config")
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", True)}  # the wrapper owns lm_head
    return WRAPPERS[model_type], Settings({**text.values, **tied}, text.where)


def _trait(config: Settings, trait: bool | str) -> bool:
    return config.flag(trait) if isinstance(trait, str) else trait


def _layer_types(family: Family, config: Settings) -> list[str]:
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    types = config.items("layer_types", str)[:count]
    if not types:
        types = [_SLIDING if family.slides(config, index) else _FULL for index in range(count)]
    if len(types) != count or not set(types) <= {_SLIDING, _FULL}:
        config.refuse("layer_types", f"{_SLIDING} or {_FULL} for each of {count} layers")
    return [*types[:-1], _FULL] if family.last_layer_is_full else types


def _layer_config(family: Family, config: Settings, index: int, layer_type: str) -> Settings:
    own: dict[str, Any] = {}
    if "per_layer_config" in config.values:
        layers = config.section("per_layer_config")
        for key in layers.values:
            if not key.isdecimal():
                layers.refuse(key, "layer numbers as the only keys")
            if int(key) == index:
                own = dict(layers.section(key).values)
                for unknown in own.keys() - _PER_LAYER_KEYS:
                    layers.section(key).refuse(unknown, f"layers to differ only in {', '.join(_PER_LAYER_KEYS)}")
    elif family.full_layers_differ and layer_type == _FULL:
        own["head_dim"] = config.integer("global_head_dim", config.get("head_dim"))
        if _trait(config, family.values_from_keys) and "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config.integer("num_global_key_value_heads")
    return Settings({**config.values, **own}, config.where)


def _attention(family: Family, config: Settings, layer_type: str) -> AttentionDescription:
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    config = Settings({**config.values, "head_dim": config.get("head_dim", config.integer("hidden_size") // heads)})
    head_dim = config.integer("head_dim")
    if head_dim % 8 or head_dim > MAX_HEAD_DIM:
        config.refuse("head_dim", f"a multiple of 8, up to {MAX_HEAD_DIM}")
    scalar = family.query_scalar
    windowed = layer_type == _SLIDING and _trait(config, family.windows) and "sliding_window" in config
    return AttentionDescription(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=(config.positive(scalar) if isinstance(scalar, str) else scalar or head_dim) ** -0.5,
        rope=describe_rope(config, head_dim, layer_type if family.rope_by_layer_type else None),
        window=config.integer("sliding_window") if windowed else None,
        qkv_bias=_trait(config, family.qkv_bias),
        out_bias=_trait(config, family.out_bias),
        qk_norm=family.qk_norm,
        value_norm=family.value_norm,
        values_from_keys=layer_type == _FULL and _trait(config, family.values_from_keys),
        sinks=family.sinks,
    )


def _feed_forward(family: Family, config: Settings, index: int) -> FeedForwardDescription:
    routing, bias = _routing(family, config, index), _trait(config, family.mlp_bias)
    width = config.integer("moe_intermediate_size" if routing and not routing.stacked else "intermediate_size")
    if family.activation == "clamped":
        limit, alpha = config.positive("swiglu_limit"), config.positive("swiglu_alpha")
        return FeedForwardDescription(width, "clamped", bias, routing, limit, alpha)
    return FeedForwardDescription(width, _ACTIVATIONS[config.choice(family.activation, _ACTIVATIONS)], bias, routing)


def _routing(family: Family, config: Settings, index: int) -> Routing | None:
    if family.router is None:
        return None
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    experts = config.integer(key, least=0, most=MAX_EXPERTS)
    if not experts or index in config.items("mlp_only_layers", int):
        return None
    if (index + 1) % config.integer("decoder_sparse_step", 1):
        return None
    top_k = config.integer("num_experts_per_tok", most=experts)
    return Routing(experts, top_k, _trait(config, family.renormalize), family.router, family.stacked_experts)
