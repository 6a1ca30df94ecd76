"""A checkpoint's folder: its JSON files, and which of its files hold the weights."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import CheckpointError
from ..settings import Settings

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MAX_JSON_BYTES = 100 << 20

# All that is small and needed: what is fetched from the hub before any weights.
SCHEME_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
TEXT_FILES = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json",
    "additional_chat_templates/*.jinja",
)  # fmt: skip


def parse_object(data: bytes, where: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} holds a {type(value).__name__}; expected a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
        return parse_object(path.read_bytes(), str(path))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor; empty without an index."""
    index = Settings(read_json(folder / INDEX), f"{INDEX}: ").section("weight_map")
    for name, file in index.values.items():
        if not isinstance(file, str) or not file.endswith(".safetensors") or _leaves_folder(file):
            index.refuse(name, "a .safetensors file inside the checkpoint's folder")
    return dict(index.values)


def choose_shards(index: dict[str, str], present: list[str]) -> list[str]:
    """The files with the weights, of those `present`. Any others are a second copy."""
    if index and not (SINGLE in present and set(index.values()).isdisjoint(present)):  # merging leaves a stale index
        return sorted(set(index.values()))
    if SINGLE in present:
        return [SINGLE]
    top = [file for file in present if "/" not in file and not file.startswith(("consolidated", "adapter_", "."))]
    return sorted(top)


def _leaves_folder(file: str) -> bool:
    path = PurePosixPath(file)
    return path.is_absolute() or ".." in path.parts
