"""The supported `model_type`s: what each one's code fixes, and transformers' defaults for what its config may omit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..settings import Settings


def _always(config: Settings, index: int) -> bool:
    return True


def _upper_layers(config: Settings, index: int) -> bool:
    return index >= config.integer("max_window_layers", 28, least=0)


def _all_but_every(period: int, key: str = "") -> Callable[[Settings, int], bool]:
    return lambda config, index: (index + 1) % config.integer(key, period) != 0


@dataclass(frozen=True)
class Family:
    """A trait that is a string names the config key that decides it."""

    defaults: Mapping[str, Any]
    slides: Callable[[Settings, int], bool] = _always  # whether a layer has the window, where no `layer_types` say
    windows: bool | str = True
    last_layer_is_full: bool = False
    full_layers_differ: bool = False  # in head size and KV heads
    rope_by_layer_type: bool = False
    qkv_bias: bool | str = "attention_bias"
    out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    qk_norm: bool = False
    value_norm: bool = False
    values_from_keys: bool | str = False  # in full layers
    sinks: bool = False
    query_scalar: int | str | None = None  # q . k is divided by its root; by that of the head size if None
    activation: Literal["hidden_act", "hidden_activation", "clamped"] = "hidden_act"
    router: str | None = None  # its name under `mlp`, in a family with experts
    renormalize: bool | str = True
    stacked_experts: bool = False
    norm_offset: float = 0.0
    output_norms: bool = False
    layer_scalars: bool = False
    scaled_embeddings: bool = False
    logit_cap: bool = False
    unsupported: Mapping[str, str] = field(default_factory=dict)  # config keys, and the features that they turn on


def _sizes(vocab: int, hidden: int, width: int, layers: int, heads: int, kv_heads: int | None, positions: int) -> dict:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": positions,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "hidden_act": "silu",
    }


_WINDOW = {"sliding_window": 4096}
_QWEN = _sizes(151936, 4096, 22016, 32, 32, 32, 32768) | _WINDOW
_GEMMA = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "rope_theta": 1e6}

_MISTRAL = Family(_sizes(32000, 4096, 14336, 32, 32, 8, 131072) | _WINDOW, qkv_bias=False, out_bias=False)
_GEMMA3 = Family(
    _sizes(262208, 2304, 9216, 26, 8, 4, 131072) | _GEMMA | _WINDOW | {"query_pre_attn_scalar": 256},
    slides=_all_but_every(6, "sliding_window_pattern"),
    rope_by_layer_type=True,
    qk_norm=True,
    query_scalar="query_pre_attn_scalar",
    activation="hidden_activation",
    norm_offset=1.0,
    output_norms=True,
    scaled_embeddings=True,
    logit_cap=True,
    unsupported={"attn_logit_softcapping": "a cap on attention scores"},
)

FAMILIES = {
    "llama": Family(_sizes(32000, 4096, 11008, 32, 32, None, 2048), windows=False, mlp_bias="mlp_bias"),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": Family(_QWEN, slides=_upper_layers, windows="use_sliding_window", qkv_bias=True, out_bias=False),
    "qwen3": Family(_QWEN | {"head_dim": 128}, slides=_upper_layers, windows="use_sliding_window", qk_norm=True),
    "qwen3_moe": Family(
        _sizes(151936, 2048, 6144, 24, 32, 4, 32768)
        | _WINDOW
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        windows="use_sliding_window",
        qk_norm=True,
        router="gate",
        renormalize="norm_topk_prob",
    ),
    "gemma3_text": _GEMMA3,
    "gemma4_text": replace(
        _GEMMA3,
        defaults=_sizes(262144, 2304, 9216, 30, 8, 4, 131072)
        | _GEMMA
        | {
            "sliding_window": 512,
            "global_head_dim": 512,
            "hidden_size_per_layer_input": 256,
            "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
        },
        slides=_all_but_every(6),
        last_layer_is_full=True,
        full_layers_differ=True,
        value_norm=True,
        values_from_keys="attention_k_eq_v",
        query_scalar=1,
        norm_offset=0.0,
        layer_scalars=True,
        unsupported={
            "hidden_size_per_layer_input": "per-layer embeddings",
            "num_kv_shared_layers": "layers that share keys and values",
            "enable_moe_block": "Gemma's experts",
        },
    ),
    "gpt_oss": Family(
        _sizes(201088, 2880, 2880, 36, 64, 8, 131072)
        | {
            "head_dim": 64,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "num_experts": 128,
            "num_experts_per_tok": 4,
            "swiglu_limit": 7.0,
            "swiglu_alpha": 1.702,
            "rope_theta": 150_000.0,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        slides=_all_but_every(2),
        mlp_bias=True,
        sinks=True,
        activation="clamped",
        router="router",
        stacked_experts=True,
    ),
}

# Multimodal models whose `text_config` is one of the families above.
WRAPPERS = {"gemma3": "gemma3_text", "gemma4": "gemma4_text"}
