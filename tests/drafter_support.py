"""Tiny DFlash drafters for the checkpoint llama-bf16, and the rounds that their authors' code gives.

To record those again: `pip install --no-deps dflash==0.1.0`, then `python tests/drafter_support.py`.
"""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

TARGET = Path(__file__).parent / "data" / "checkpoints" / "llama-bf16"
RECORDED = Path(__file__).parent / "data" / "dflash-rounds.safetensors"
PROMPT, ROUNDS, BLOCK = list(range(40, 60)), 7, 6
CLEAR_MARGIN = 0.25  # between the two best scores, above which BF16 cannot change a draft

_TARGET = json.loads((TARGET / "config.json").read_text())
_HIDDEN, _VOCAB = _TARGET["hidden_size"], _TARGET["vocab_size"]
_LAYERS = {
    "model_type": "qwen3",
    "hidden_size": _HIDDEN,
    "vocab_size": _VOCAB,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 12,
}
_SECOND = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32}
_SCALED = {"output_multiplier": 2.0, "final_logit_softcapping": 20.0, "input_embedding_scale": 1.5}
DRAFTERS = {
    "dflash": {"target_layer_ids": [1, 0]},
    "dflash2": {"target_layer_ids": [0, 1], **_SECOND, **_SCALED},
    "speculators": {"target_layer_ids": [0]},
}
_SMALL_HEAD = torch.arange(1, _VOCAB, 2)  # the tokens that "speculators" can draft


def _authors_config(name):
    own = {"block_size": BLOCK, "mask_token_id": 3, **DRAFTERS[name]}
    second = {"is_causal": False, "selector_top_k": 4} if name == "dflash2" else {}
    return _LAYERS | {"dflash_config": own, "num_target_layers": 2} | second


def _weights(name):
    layer = {f"self_attn.{x}_proj.weight": (rows, _HIDDEN) for x, rows in zip("qkv", (256, 128, 128), strict=True)}
    layer |= {f"mlp.{x}_proj.weight": (128, _HIDDEN) for x in ("gate", "up")}
    layer |= {"self_attn.o_proj.weight": (_HIDDEN, 256), "mlp.down_proj.weight": (_HIDDEN, 128)}
    layer |= {f"self_attn.{x}_norm.weight": (64,) for x in "qk"}
    layer |= {f"{x}_layernorm.weight": (_HIDDEN,) for x in ("input", "post_attention")}
    shapes = {"fc.weight": (_HIDDEN, _HIDDEN * len(DRAFTERS[name]["target_layer_ids"]))}
    shapes |= {"norm.weight": (_HIDDEN,), "hidden_norm.weight": (_HIDDEN,)}
    if name == "dflash2":
        for half in "attention_conv", "mlp_conv":
            layer |= {
                f"{half}.base_kernel": (2, 2, _HIDDEN),
                f"{half}.kernel_projection.weight": (_HIDDEN // 4, _HIDDEN),
            }
        shapes |= {f"candidate_selector.{x}_codebook": (_VOCAB, 32) for x in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = 32, _HIDDEN
    shapes |= {f"layers.{index}.{key}": shape for index in range(2) for key, shape in layer.items()}
    generator, weights = np.random.default_rng(0), {}
    for key, shape in shapes.items():
        noise = torch.from_numpy(generator.standard_normal(shape))
        is_matrix = len(shape) == 2 and "codebook" not in key
        scale = shape[-1] ** -0.5 * (0.2 if "kernel" in key else 4 if "o_proj" in key else 1) if is_matrix else 0.3
        weights[key] = (noise * scale + ("norm" in key) + 0.5 * ("base" in key)).bfloat16()
    return weights


def write_drafter(name, folder, **changes):
    config, weights = _authors_config(name), _weights(name)
    if name == "speculators":
        config = {"speculators_model_type": "dflash", "transformer_layer_config": _LAYERS, "block_size": BLOCK}
        config |= {"mask_token_id": 3, "aux_hidden_state_layer_ids": [1], "draft_vocab_size": len(_SMALL_HEAD)}
        weights["lm_head.weight"] = load_file(TARGET / "model.safetensors")["model.embed_tokens.weight"][_SMALL_HEAD]
        weights["d2t"] = _SMALL_HEAD - torch.arange(len(_SMALL_HEAD))
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file(weights, folder / "model.safetensors")
    return folder


@torch.no_grad()
def _record(name, folder):
    """In float32. The answer follows a round's first few drafts, as far as they are clear, and then parts from them."""
    from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
    from transformers import AutoModelForCausalLM

    (folder / "config.json").write_text(json.dumps(_authors_config(name)))
    save_file(_weights(name), folder / "model.safetensors")
    model = (DFlash2DraftModel if name == "dflash2" else DFlashDraftModel).from_pretrained(folder, dtype=torch.float32)
    target, tokens, rounds = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32), [*PROMPT, 9], []
    for index in range(ROUNDS):
        hidden = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = target.model.embed_tokens(torch.tensor([[tokens[-1], *[3] * (BLOCK - 1)]]))
        hidden = model(
            target_hidden=extract_context_feature(hidden, model.target_layer_ids),
            noise_embedding=block * DRAFTERS[name].get("input_embedding_scale", 1),
            position_ids=torch.arange(len(tokens) - 1 + BLOCK)[None],
        )[:, 1:]
        logits = model.compute_logits(hidden, target.lm_head)[0]
        if name == "speculators":
            logits[:, ::2] = -math.inf
        drafts, margins = logits.argmax(1), -logits.topk(2).values.diff()[:, 0]
        if name == "dflash2":
            drafts = model.propose(hidden, torch.tensor(tokens[-1:]), target.lm_head, 0)[0][0]
            margins = _selector_margins(model.candidate_selector, hidden[0], logits, [tokens[-1], *drafts[:-1]])
        clear = margins > CLEAR_MARGIN
        clear = clear.cumprod(0).bool() if name == "dflash2" else clear
        kept = min(index % BLOCK, int(clear.cumprod(0).sum()))
        tokens += [*drafts[:kept].tolist(), int(logits[min(kept, BLOCK - 2)].nan_to_num(neginf=99).argmin())]
        rounds.append((logits.half(), drafts.where(clear, -1)))
    logits, drafts = map(torch.stack, zip(*rounds, strict=True))
    return {f"{name}.answer": torch.tensor(tokens[len(PROMPT) :]), f"{name}.logits": logits, f"{name}.drafts": drafts}


def _selector_margins(selector, hidden, logits, before):
    """Also against the best token that is no candidate, which rounding could make one."""
    values, candidates = logits.topk(selector.top_k + 1)
    context = selector.predecessor_codebook(torch.tensor(before)) * selector.hidden_projection(hidden)
    scores = values + torch.einsum("pr,pkr->pk", context, selector.successor_codebook(candidates))
    at_the_edge = (scores.argmax(1) >= selector.top_k - 1) & (values[:, -2] - values[:, -1] < CLEAR_MARGIN)
    return (-scores.topk(2).values.diff()[:, 0]).where(~at_the_edge, 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save_file({key: value for name in DRAFTERS for key, value in _record(name, Path(scratch)).items()}, RECORDED)
