"""Tiny models of each family, built and saved by transformers, whose float32 logits are the reference."""

from functools import cache

import pytest
import torch

VOCAB = 128

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_HYBRID = {
    "full_attention_interval": 2,
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 128}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}}
_GEMMA = {"sliding_window": 16, "global_head_dim": 128, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _GEMMA | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
_PIXTRAL = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 32, "image_size": 28}
_QWEN_TOWER = {"depth": 1, "num_heads": 1, "out_hidden_size": 128, "num_position_embeddings": 4, "patch_size": 2}

# The model type, the text model's config, and the vision tower's if there is a wrapper.
FAMILIES = {
    "qwen3_5": ("qwen3_5", _HYBRID, _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _SHARED, None),
    "qwen3_next": ("qwen3_next", _HYBRID | _SHARED | {"mlp_only_layers": [0], "norm_topk_prob": False}, None),
    "qwen3_vl": ("qwen3_vl", _MROPE, _QWEN_TOWER | {"deepstack_visual_indexes": []}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _MROPE | _EXPERTS, _QWEN_TOWER | {"deepstack_visual_indexes": []}),
    "gemma4 experts": (
        "gemma4_text",
        _GEMMA4 | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 64},
        None,
    ),
    "gemma4 per layer": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 64,
            "num_hidden_layers": 5,
            "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
        None,
    ),
    "gemma4_unified": (
        "gemma4_unified",
        _GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 4, "patch_size": 2},
    ),
    "mistral3": ("mistral3", {"model_type": "mistral", "sliding_window": None}, _PIXTRAL),
    "ministral3": (
        "mistral3",
        {"model_type": "ministral3", "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
        _PIXTRAL,
    ),
}
IDS = torch.randint(VOCAB, (80,), generator=torch.Generator().manual_seed(0)).tolist()


@cache
@torch.no_grad()
def reference_model(family):
    """In float32, with weights that BF16 holds exactly."""
    transformers = pytest.importorskip("transformers")
    model_type, text, tower = FAMILIES[family]
    text, auto = _SIZES | text, transformers.AutoModelForCausalLM
    if tower:
        text = {"text_config": text, "vision_config": tower | {"hidden_size": 32, "intermediate_size": 32}}
        auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(model_type, **text)
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_drawn(name, tensor, torch.randn(tensor.shape, generator=generator), family).bfloat16())
    return model


def _drawn(name, initial, noise, family):
    """Every vector is moved well off its initial value, so that one that is skipped or misplaced shows."""
    if name.endswith("A_log"):
        return torch.linspace(-3, 0, len(noise))
    if name.endswith("dt_bias"):
        return noise - 2
    if noise.dim() < 2:
        unscaled_scores = "gemma" in family and name.endswith("q_norm.weight")
        return (initial + noise / 4) * (len(noise) ** -0.5 if unscaled_scores else 1)
    # A sharp router leaves little weight to the last expert chosen, which a rounding error may swap for the next.
    sharpness = 3 if name.endswith("mlp.gate.weight") else 30 if name.endswith("router.proj.weight") else 1
    return noise * (1 if "embed_tokens" in name else sharpness * noise.shape[-1] ** -0.5)


def save(family, folder):
    """Returns the logits of IDS."""
    model = reference_model(family)
    model.save_pretrained(folder)
    with torch.no_grad():
        return model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0]
