"""From a config.json to a description."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

from ..settings import Settings
from .description import (
    AttentionDescription,
    DeltaNetDescription,
    Description,
    FeedForwardDescription,
    LayerDescription,
    PerLayerEmbeddings,
    Routing,
    SharedExpert,
)
from .families import FAMILIES, WRAPPERS, Family
from .rope import context_length, describe_query_scaling, describe_rope

MAX_LAYERS = 1024
MAX_EXPERTS = 1024
MAX_HEAD_DIM = 512
DELTA_NET_HEAD_DIMS = (32, 64, 128)
MAX_TAPS = 8

_SLIDING, _LINEAR, _FULL = "sliding_attention", "linear_attention", "full_attention"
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
    for key, values in family.fixed.items():
        if config.get(key, values[0]) not in values:
            config.refuse(key, f"{' or '.join(map(repr, values))}: mirgemm supports nothing else in {model_type}")
    if config.get("use_bidirectional_attention") != "vision":
        config.forbid("use_bidirectional_attention", "attention to later tokens")
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "true")

    hidden_size = config.integer("hidden_size")
    capped = family.logit_cap and "final_logit_softcapping" in config
    return Description(
        model_type=model_type,
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden_size,
        max_positions=context_length(config),
        layers=_layers(family, config),
        norm_eps=config.positive("rms_norm_eps"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        norm_offset=family.norm_offset,
        output_norms=family.output_norms,
        layer_scalars=family.layer_scalars,
        embedding_scale=_embedding_scale(hidden_size) if family.scaled_embeddings else 1.0,
        logit_cap=config.positive("final_logit_softcapping") if capped else None,
        per_layer_embeddings=_per_layer_embeddings(config) if family.per_layer_embeddings else None,
    )


def _text_config(config: Settings) -> tuple[str, Settings]:
    model_type = config.choice("model_type", [*FAMILIES, *WRAPPERS])
    if any("Classification" in name or "Reward" in name for name in config.items("architectures", str)):
        config.refuse("architectures", "a model that generates text")
    if model_type not in WRAPPERS:
        return model_type, config
    wrapper, text = WRAPPERS[model_type], config.section("text_config")
    default, *others = wrapper.text_types
    tied = config.flag("tie_word_embeddings", wrapper.tied_embeddings or text.flag("tie_word_embeddings"))
    text_type = text.choice("model_type", wrapper.text_types, default) if others else default
    return text_type, Settings({**text.values, "tie_word_embeddings": tied}, text.where)


def _trait(config: Settings, trait: bool | str) -> bool:
    return config.flag(trait) if isinstance(trait, str) else trait


def _layers(family: Family, config: Settings) -> tuple[LayerDescription, ...]:
    types = _layer_types(family, config)
    sharing = config.integer("num_kv_shared_layers", 0, least=0, most=len(types) - 1) if family.shares_kv else 0
    sources: dict[str, tuple[int, AttentionDescription]] = {}  # for each type, the last layer with keys of its own
    layers = []
    for index, layer_type in enumerate(types):
        layer = _layer_config(family, config, index, layer_type)
        if layer_type == _LINEAR:
            layers.append(LayerDescription(_delta_net(family, layer), _feed_forward(family, layer, index)))
            continue
        attention = _attention(family, layer, layer_type)
        if index < len(types) - sharing:
            sources[layer_type] = index, attention
        else:
            source, like = sources.get(layer_type, (None, None))
            if like != attention:
                config.refuse(
                    "num_kv_shared_layers", f"few enough that an earlier {layer_type} layer is like layer {index}"
                )
            attention = replace(attention, kv_source=source)
            if layer.flag("use_double_wide_mlp"):
                layer = Settings(
                    {**layer.values, "intermediate_size": 2 * layer.integer("intermediate_size")}, layer.where
                )
        layers.append(LayerDescription(attention, _feed_forward(family, layer, index)))
    return tuple(layers)


def _layer_types(family: Family, config: Settings) -> list[str]:
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    types = config.items("layer_types", str)[:count]
    if not types:
        types = [family.local_type if family.is_local(config, index) else _FULL for index in range(count)]
    if len(types) != count or not set(types) <= {family.local_type, _FULL}:
        config.refuse("layer_types", f"{family.local_type} or {_FULL} for each of {count} layers")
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
    head_dim = config.get("head_dim", config.integer("hidden_size") // heads)
    config = Settings({**config.values, "head_dim": head_dim}, config.where)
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
        gated=family.gated_attention,
        query_scaling=describe_query_scaling(config) if family.query_scaling else None,
    )


def _delta_net(family: Family, config: Settings) -> DeltaNetDescription:
    key_heads, value_heads = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
    if value_heads % key_heads:
        config.refuse("linear_num_key_heads", f"a divisor of linear_num_value_heads, {value_heads}")
    head_dim = config.integer("linear_key_head_dim")
    if head_dim not in DELTA_NET_HEAD_DIMS:
        config.refuse("linear_key_head_dim", f"one of {', '.join(map(str, DELTA_NET_HEAD_DIMS))}")
    if config.integer("linear_value_head_dim") != head_dim:
        config.refuse("linear_value_head_dim", f"the same as linear_key_head_dim, {head_dim}")
    taps = config.integer("linear_conv_kernel_dim", least=2, most=MAX_TAPS)
    return DeltaNetDescription(key_heads, value_heads, head_dim, taps, family.interleaved_projections)


def _feed_forward(family: Family, config: Settings, index: int) -> FeedForwardDescription:
    routing, bias = _routing(family, config, index), _trait(config, family.mlp_bias)
    width = config.integer("moe_intermediate_size" if routing and not routing.stacked else "intermediate_size")
    if family.activation == "clamped":
        limit, alpha = config.positive("swiglu_limit"), config.positive("swiglu_alpha")
        return FeedForwardDescription(width, "clamped", bias, routing, limit, alpha)
    activation, shared = _ACTIVATIONS[config.choice(family.activation, _ACTIVATIONS)], None
    if routing and (kind := family.shared_expert):
        key = "shared_expert_intermediate_size" if kind == "gated" else "intermediate_size"
        shared = SharedExpert(config.integer(key), kind)
    return FeedForwardDescription(width, activation, bias, routing, shared=shared)


def _routing(family: Family, config: Settings, index: int) -> Routing | None:
    if not _trait(config, family.experts):
        return None
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    experts = config.integer(key, least=0, most=MAX_EXPERTS)
    if not experts or index in config.items("mlp_only_layers", int):
        return None
    if (index + 1) % config.integer("decoder_sparse_step", 1):
        return None
    top_k = config.integer(family.top_k, most=experts)
    renormalize = _trait(config, family.renormalize)
    stacked, module = family.stacked_experts, family.experts_module
    return Routing(experts, top_k, renormalize, family.router, stacked, module, family.scaled_experts)


def _per_layer_embeddings(config: Settings) -> PerLayerEmbeddings | None:
    if not (width := config.integer("hidden_size_per_layer_input", 0, least=0)):
        return None
    if width % 8:
        config.refuse("hidden_size_per_layer_input", "a multiple of 8")
    vocab_size = config.integer("vocab_size_per_layer_input", least=config.integer("vocab_size"))
    return PerLayerEmbeddings(vocab_size, width, _embedding_scale(width))


def _embedding_scale(width: int) -> float:
    """Gemma was trained with this factor rounded to BF16."""
    return torch.tensor(width**0.5, dtype=torch.float32).bfloat16().item()
