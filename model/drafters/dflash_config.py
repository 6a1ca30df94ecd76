"""Reads a DFlash or DFlash2 drafter, in its authors' format or in that of `speculators`, and checks that it fits."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..architectures import AttentionDescription, Description, describe, parts
from ..architectures.parts import Matrix, Parts, Vector
from ..checkpoint import Checkpoint, TensorSource
from ..checkpoint.files import read_json
from ..checkpoint.locate import Location
from ..checkpoint.quantizers import find_reader
from ..kernels.drafting import CONVOLVE_BLOCK
from ..kernels.rows import soft_cap_kernels
from ..settings import Settings
from ..spec import ModelSpec
from .checkpoint import Architecture, DrafterCheckpoint
from .dflash import MOST_CANDIDATES, Convolutions, DFlash, Selector, scaled
from .drafter import DrafterBuilder

_HALVES = ("attention_conv", "mlp_conv")
_CODEBOOKS = ("predecessor_codebook", "successor_codebook")


@dataclass(frozen=True)
class DrafterFiles:
    """A drafter, wherever it lies."""

    name: str
    json: Callable[[str], dict[str, Any]]  # parses one of its files; empty if there is no such file
    tensors: Callable[[bool], TensorSource]  # with their values, or not

    @staticmethod
    def locate(model: str | os.PathLike[str], revision: str | None) -> "DrafterFiles":
        location = Location(model, revision)
        return DrafterFiles(os.fspath(model), lambda file: read_json(location.folder / file), location.tensors)


def open_dflash(files: DrafterFiles, target: Checkpoint, quantize: str | None, weights: bool) -> DrafterCheckpoint:
    """`weights` is as for `Checkpoint.open`."""
    name = f"The drafter {files.name}"
    architecture = _describe(Settings(files.json("config.json"), f"{name}: config.json: "), target.description)
    reader, source = find_reader(files.json), files.tensors(weights)
    names = {_own_name(stored): stored for stored in source.headers}
    return DrafterCheckpoint(name, architecture, reader, source, names, target, quantize)


def _describe(config: Settings, target: Description) -> Architecture:
    read = _of_speculators if "speculators_model_type" in config else _of_authors
    layers, own, taps = read(config, len(target.layers))
    description = _layers(layers, own)
    for key in "hidden_size", "vocab_size":
        if getattr(description, key) != getattr(target, key):
            layers.refuse(key, f"the target's, {getattr(target, key)}")
    own.integer("mask_token_id", least=0, most=target.vocab_size - 1)

    hidden, vocabulary = target.hidden_size, own.integer("draft_vocab_size", target.vocab_size, most=target.vocab_size)
    groups: dict[str, tuple[Matrix, ...]] = {"fc": (Matrix("model.fc", (hidden, len(taps) * hidden)),)}
    if vocabulary < target.vocab_size:
        groups["head"] = (Matrix(parts.HEAD, (vocabulary, hidden), role="head"),)
    names = Parts(groups, {"context": Vector("model.hidden_norm.weight", hidden)})
    if "selector_rank" in own:
        names |= _second_version(own, description)
    drafts = own.integer("block_size", 16, least=2) - 1
    return Architecture(description, names, taps, drafts, partial(_build, own))


def _of_authors(config: Settings, target_layers: int) -> tuple[Settings, Settings, tuple[int, ...]]:
    """The settings of its layers, its own settings, and its taps."""
    if "dflash_config" not in config and "num_target_layers" not in config:
        config.refuse("dflash_config", "the config of a DFlash drafter")
    own, count = config.section("dflash_config").with_defaults(config.values), config.integer("num_hidden_layers")
    if config.integer("num_target_layers", target_layers) != target_layers:
        config.refuse("num_target_layers", f"the target's, {target_layers}")
    spread = [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)] if count > 1 else []
    own = own.with_defaults({"target_layer_ids": spread or [target_layers // 2]})
    return config, own, _taps(own, "target_layer_ids", range(target_layers))


def _of_speculators(config: Settings, target_layers: int) -> tuple[Settings, Settings, tuple[int, ...]]:
    second = config.choice("speculators_model_type", ("dflash", "dflash2")) == "dflash2"
    config.forbid("sample_from_anchor", "a draft from the block's first row")
    defaults = {"block_size": 8, "draft_vocab_size": 32000}
    if second:
        defaults |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
    if config.flag("sliding_window_non_causal", second):
        defaults["is_causal"] = False
    layers = config.section("transformer_layer_config").with_defaults({"use_sliding_window": True})
    taps = _taps(config, "aux_hidden_state_layer_ids", range(1, target_layers))  # it numbers a layer's input
    return layers, config.with_defaults(defaults), tuple(tap - 1 for tap in taps)


def _taps(config: Settings, key: str, allowed: range) -> tuple[int, ...]:
    taps = tuple(config.items(key, int))
    if not taps or not all(tap in allowed for tap in taps):
        config.refuse(key, f"layers of the target, from {allowed.start} to {allowed.stop - 1}")
    return taps


def _layers(layers: Settings, own: Settings) -> Description:
    """They are Qwen3's. Unless the config says otherwise, only those with a window are causal."""
    layers.integer("hidden_size")
    description = describe({**layers.values, "model_type": "qwen3", "is_causal": True, "tie_word_embeddings": False})
    changed = []
    for layer in description.layers:
        assert isinstance(layer.attention, AttentionDescription)
        causal = own.flag("is_causal", layer.attention.window is not None)
        changed.append(replace(layer, attention=replace(layer.attention, causal=causal)))
    return replace(description, layers=tuple(changed))


def _second_version(own: Settings, description: Description) -> Parts:
    hidden, taps, group = description.hidden_size, own.integer("conv_kernel_size"), own.integer("conv_group_size")
    if hidden % group:
        own.refuse("conv_group_size", f"a divisor of hidden_size, {hidden}")
    own.integer("selector_top_k", most=MOST_CANDIDATES)
    rank, selector, names = own.integer("selector_rank", most=hidden), "model.candidate_selector", Parts()
    names.groups["selector"] = (Matrix(f"{selector}.hidden_projection", (rank, hidden), role="router"),)
    for use in _CODEBOOKS:
        names.groups[use] = (Matrix(f"{selector}.{use}", (description.vocab_size, rank), role="embedding"),)
    for use in (f"{index}.{half}" for index in range(len(description.layers)) for half in _HALVES):
        shape = 2 * taps * hidden // group, hidden
        names.groups[use] = (Matrix(f"model.layers.{use}.kernel_projection", shape, role="router"),)
        names.vectors[use] = Vector(f"model.layers.{use}.base_kernel", 2 * taps * hidden, (2, taps, hidden))
    return names


def _own_name(stored: str) -> str:
    name = re.sub(r"_codebook$", "_codebook.weight", stored.removeprefix("model."))
    return name if name.startswith(parts.HEAD) else f"model.{name}"


def _build(own: Settings, builder: DrafterBuilder) -> DFlash:
    source, names, common = builder.source, builder.architecture.own, builder.common()

    def convolutions(use: str) -> Convolutions:
        constants = source.vector(names.vectors[use]).view(2, own.integer("conv_kernel_size"), -1)
        return Convolutions(constants, builder.projection(use))

    pairs, selector = [], None
    if "selector" in names.groups:
        source.needs(lambda arch: [CONVOLVE_BLOCK.kernel(arch)])
        for index in range(len(common["layers"])):
            pairs.append((convolutions(f"{index}.{_HALVES[0]}"), convolutions(f"{index}.{_HALVES[1]}")))
        codebooks = (source.table(*names.groups[use]) for use in _CODEBOOKS)
        selector = Selector(own.integer("selector_top_k"), builder.projection("selector", norm=True), *codebooks)
    if cap := own.positive("final_logit_softcapping") if own.get("final_logit_softcapping") else None:
        source.needs(soft_cap_kernels)
    return DFlash(
        **common,
        context_norm=builder.norm("context"),
        head_norm=scaled(common["norm"], own.positive("output_multiplier", 1.0)),
        mask_token=own.integer("mask_token_id", least=0),
        embedding_scale=own.positive("input_embedding_scale", 1.0),
        logit_cap=cap,
        head_tokens=_head_tokens(builder),
        convolutions=pairs,
        selector=selector,
    )


def _head_tokens(builder: DrafterBuilder) -> Tensor | None:
    """`d2t` has each token's id less its place in the head."""
    source, vocab_size = builder.source, builder.architecture.description.vocab_size
    count = next((head.shape[0] for head in builder.architecture.own.groups.get("head", ())), vocab_size)
    if count == vocab_size:
        return None
    tokens, tensors = torch.arange(count, device=source.device), source.checkpoint.tensors
    if source.checkpoint.has_headers:
        tensors.expect("model.d2t", (torch.int32, torch.int64), (count,))
    if not isinstance(source, ModelSpec):
        tokens += tensors.read("model.d2t", source.device)
        if tokens.min() < 0 or tokens.max() >= vocab_size:
            tensors.refuse("model.d2t", f"leads to tokens outside the target's {vocab_size}")
    return tokens
