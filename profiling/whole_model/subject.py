"""The model that a command line names: a checkpoint, or random weights for a config."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mirgemm.llm import LLM
from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.model.checkpoint.files import read_json
from mirgemm.model.checkpoint.source import HeadersOnly
from mirgemm.model.loading import Options
from mirgemm.profiling.whole_model.random_weights import random_checkpoint
from mirgemm.profiling.workloads import MODEL_FORMATS, PRESETS, split_format

_FP8_OPTIONS = "activations", "kv_cache_dtype"


@dataclass(frozen=True)
class Subject:
    checkpoint: Checkpoint
    options: Options

    @property
    def stored_bytes(self) -> int:
        return sum(header.nbytes for header in self.checkpoint.tensors.source.headers.values())

    def load(self, device: torch.device | str, driver: Callable[..., Any] = LLM, **arguments: Any) -> Any:
        """`driver` is `LLM` or `AsyncLLM`."""
        arguments |= {name: getattr(self.options, name) for name in ("quantize", "deterministic", *_FP8_OPTIONS)}
        return driver(self.checkpoint, device=device, **arguments)


def subject_of(args: Namespace, text: str) -> Subject:
    """With the options that the command's flags give."""
    subject = open_subject(text, args.layers, args.deterministic)
    return replace(subject, options=replace(subject.options, **{name: getattr(args, name) for name in _FP8_OPTIONS}))


def open_subject(text: str, layers: int | None, deterministic: bool) -> Subject:
    name, format = split_format(text, MODEL_FORMATS)
    path = Path(name).expanduser()
    if not path.exists():
        path = PRESETS.get(name.lower(), path)
    elif (path / "config.json").is_file() and not any(path.glob("*.safetensors*")):
        path /= "config.json"
    if path.suffix.lower() == ".json":
        return Subject(_random(path, format, layers), Options(deterministic=deterministic))

    if layers:
        raise ValueError(f"--layers is for random weights, and {name} is a checkpoint; name its config.json instead")
    checkpoint = Checkpoint.open(name)
    stored = _stored_format(checkpoint)
    if format not in (None, stored) and stored != "bf16":
        raise ValueError(f"{name} is in {stored} and cannot become {format}; for random weights, name its config.json")
    return Subject(checkpoint, Options(quantize=None if format == stored else format, deterministic=deterministic))


def _random(path: Path, format: str | None, layers: int | None) -> Checkpoint:
    if not path.is_file():
        raise CheckpointError(f"There is no file {path}")
    config = read_json(path)
    name = f"random {path.resolve().parent.name if path.name == 'config.json' else path.stem}"
    format = format or _stored_format(Checkpoint.in_memory(config, HeadersOnly({}), name))
    if format not in MODEL_FORMATS:
        raise ValueError(f"{path} asks for {format}; random weights come in {', '.join(MODEL_FORMATS)}")
    if layers:
        (config.get("text_config") or config)["num_hidden_layers"] = layers
        name += f" of {layers} layers"
    return random_checkpoint(config, format, name)


def _stored_format(checkpoint: Checkpoint) -> str:
    matrices = (matrix for group in checkpoint.fused_groups for matrix in group)
    formats = (checkpoint.schemes(matrix)[0].encoding.format for matrix in matrices)
    return next((format for format in formats if format != "bf16"), "bf16")
