"""Finds the quantization config, wherever its quantizer put it, and the reader for it."""

from collections.abc import Callable
from typing import Any

from ..settings import Settings
from .auto_round import AutoRound
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .files import SCHEME_FILES
from .fp8 import Fp8
from .gptq import Gptq
from .model_optimizer import ModelOptimizer
from .reader import Reader
from .stacked import GptOss

READERS: dict[str, type[Reader]] = {
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOptimizer,
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": AutoRound,
    "intel/auto-round": AutoRound,
    "fp8": Fp8,
    "mxfp4": GptOss,
}


def find_reader(json: Callable[[str], dict[str, Any]]) -> Reader:
    model = Settings(json("config.json"))
    configs = [
        model.section("quantization_config"),
        model.section("text_config").section("quantization_config"),
        model.section("compression_config"),
        *(Settings(json(file), f"{file}: ") for file in SCHEME_FILES),
    ]
    configs = [config for config in configs if config.values]
    if not configs:
        return Reader(model)
    config, method = configs[0], _method(configs[0])
    for other in configs[1:]:  # a file beside config.json may have keys that it lacks
        if _method(other) == method:
            config = config.with_defaults(other.section("quantization").values or other.values)
    return READERS[method](config)


def _method(config: Settings) -> str:
    """The files beside config.json are older than the key `quant_method`."""
    if "quantization" in config or "quant_algo" in config:
        return "modelopt"
    unnamed = "awq" if "w_bit" in config or "zero_point" in config else "gptq" if "bits" in config else None
    return config.choice("quant_method", READERS, unnamed)
