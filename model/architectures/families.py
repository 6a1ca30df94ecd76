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
    # The type of the layers that do not attend to everything, and whether a layer is one, where no `layer_types` say.
    local_type: Literal["sliding_attention", "linear_attention"] = "sliding_attention"
    is_local: Callable[[Settings, int], bool] = _always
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
    gated_attention: bool = False
    query_scaling: bool = False
    shares_kv: bool = False  # the last `num_kv_shared_layers` read the keys and values of earlier ones
    interleaved_projections: bool = False  # of Gated DeltaNet
    query_scalar: int | str | None = None  # q . k is divided by its root; by that of the head size if None
    activation: Literal["hidden_act", "hidden_activation", "clamped"] = "hidden_act"
    experts: bool | str = False
    experts_module: str = "mlp."
    router: str = "gate"  # its name under that module
    top_k: str = "num_experts_per_tok"
    shared_expert: Literal["gated", "normed"] | None = None
    renormalize: bool | str = True
    stacked_experts: bool = False
    scaled_experts: bool = False
    norm_offset: float = 0.0
    output_norms: bool = False
    layer_scalars: bool = False
    scaled_embeddings: bool = False
    logit_cap: bool = False
    per_layer_embeddings: bool = False
    unsupported: Mapping[str, str] = field(default_factory=dict)  # config keys, and the features that they turn on
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # config keys, and the only values supported


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, of which only the text model in `text_config` is run."""

    text_types: tuple[str, ...]  # the families that it can hold, its default first
    tied_embeddings: bool  # by default. The wrapper owns lm_head, so its own key decides.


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


def _experts(count: int, top_k: int, width: int) -> dict:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}


_WINDOW = {"sliding_window": 4096}
_QWEN = _sizes(151936, 4096, 22016, 32, 32, 32, 32768) | _WINDOW
_GEMMA = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "rope_theta": 1e6}
_HYBRID = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "shared_expert_intermediate_size": 512,
}

_MISTRAL = Family(_sizes(32000, 4096, 14336, 32, 32, 8, 131072) | _WINDOW, qkv_bias=False, out_bias=False)
_GEMMA3 = Family(
    _sizes(262208, 2304, 9216, 26, 8, 4, 131072) | _GEMMA | _WINDOW | {"query_pre_attn_scalar": 256},
    is_local=_all_but_every(6, "sliding_window_pattern"),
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
_GEMMA4 = replace(
    _GEMMA3,
    defaults=_sizes(262144, 2304, 9216, 30, 8, 4, 131072)
    | _GEMMA
    | {
        "sliding_window": 512,
        "global_head_dim": 512,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    },
    is_local=_all_but_every(6),
    last_layer_is_full=True,
    full_layers_differ=True,
    value_norm=True,
    values_from_keys="attention_k_eq_v",
    shares_kv=True,
    query_scalar=1,
    norm_offset=0.0,
    layer_scalars=True,
    unsupported={},
)
_QWEN3_5 = Family(
    _sizes(248320, 4096, 12288, 32, 16, 4, 32768) | _HYBRID,
    local_type="linear_attention",
    is_local=_all_but_every(4, "full_attention_interval"),
    qk_norm=True,
    gated_attention=True,
    norm_offset=1.0,
    fixed={"attn_output_gate": (True,), "hidden_act": ("silu", "swish"), "output_gate_type": ("silu", "swish")},
)

FAMILIES = {
    "llama": Family(_sizes(32000, 4096, 11008, 32, 32, None, 2048), windows=False, mlp_bias="mlp_bias"),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": replace(
        _MISTRAL,
        defaults=_sizes(131072, 4096, 14336, 34, 32, 8, 262144)
        | {
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
        query_scaling=True,
    ),
    "qwen2": Family(_QWEN, is_local=_upper_layers, windows="use_sliding_window", qkv_bias=True, out_bias=False),
    "qwen3": Family(_QWEN | {"head_dim": 128}, is_local=_upper_layers, windows="use_sliding_window", qk_norm=True),
    "qwen3_moe": Family(
        _sizes(151936, 2048, 6144, 24, 32, 4, 32768) | _WINDOW | _experts(128, 8, 768),
        windows="use_sliding_window",
        qk_norm=True,
        experts=True,
        renormalize="norm_topk_prob",
    ),
    # Multimodal RoPE gives a text token the same position on all three of its axes, which is plain RoPE.
    "qwen3_vl_text": Family(
        _sizes(151936, 4096, 22016, 32, 32, 32, 128000) | {"head_dim": 128, "rope_theta": 5e5},
        windows=False,
        qk_norm=True,
    ),
    "qwen3_vl_moe_text": Family(
        _sizes(151936, 2048, 5632, 24, 16, 16, 128000) | _experts(60, 4, 1408) | {"rope_theta": 5e5},
        windows=False,
        qk_norm=True,
        experts=True,
    ),
    "qwen3_next": replace(
        _QWEN3_5,
        defaults=_sizes(151936, 2048, 5632, 48, 16, 2, 32768)
        | _HYBRID
        | _experts(512, 10, 512)
        | {"norm_topk_prob": True},
        interleaved_projections=True,
        experts=True,
        shared_expert="gated",
        renormalize="norm_topk_prob",
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        defaults=_sizes(248320, 2048, 5632, 40, 16, 2, 32768) | _HYBRID | _experts(256, 8, 512),
        experts=True,
        shared_expert="gated",
    ),
    "gemma3_text": _GEMMA3,
    "gemma4_text": replace(
        _GEMMA4,
        defaults={**_GEMMA4.defaults, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144},
        experts="enable_moe_block",
        experts_module="",
        router="router.proj",
        top_k="top_k_experts",
        shared_expert="normed",
        scaled_experts=True,
        per_layer_embeddings=True,
    ),
    "gemma4_unified_text": replace(
        _GEMMA4,
        defaults={**_GEMMA4.defaults, "sliding_window": 1024, "max_position_embeddings": 262144},
        unsupported={
            "hidden_size_per_layer_input": "per-layer embeddings in gemma4_unified",
            "enable_moe_block": "experts in gemma4_unified",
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
        is_local=_all_but_every(2),
        mlp_bias=True,
        sinks=True,
        activation="clamped",
        experts=True,
        router="router",
        stacked_experts=True,
    ),
}

WRAPPERS = {
    "mistral3": Wrapper(("mistral", "ministral", "ministral3"), tied_embeddings=True),
    **{name: Wrapper((f"{name}_text",), False) for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")},
    **{name: Wrapper((f"{name}_text",), True) for name in ("gemma3", "gemma4", "gemma4_unified")},
}
