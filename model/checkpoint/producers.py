"""Finds the quantization scheme, wherever its producer put it, and the reader for it."""

from collections.abc import Callable
from typing import Any

from ..settings import Settings
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .files import SCHEME_FILES
from .gptq import Gptq
from .model_optimizer import ModelOptimizer
from .reader import Reader
from .stacked import GptOss

READERS: dict[str, type[Reader]] = {
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOptimizer,
    "awq": Awq,
    "gptq": Gptq,
    "mxfp4": GptOss,
}


def find_reader(json: Callable[[str], dict[str, Any]]) -> Reader:
    config = Settings(json("config.json"))
    schemes = [
        config.section("quantization_config"),
        config.section("text_config").section("quantization_config"),
        config.section("compression_config"),
        *(Settings(json(file), f"{file}: ") for file in SCHEME_FILES),
    ]
    schemes = [scheme for scheme in schemes if scheme.values]
    if not schemes:
        return Reader(config)
    scheme, method = schemes[0], _method(schemes[0])
    for other in schemes[1:]:  # a file beside config.json may have keys that it lacks
        if _method(other) == method:
            scheme = scheme.with_defaults(other.section("quantization").values or other.values)
    return READERS[method](scheme)


def _method(scheme: Settings) -> str:
    """The files beside config.json are older than the key `quant_method`."""
    if "quantization" in scheme or "quant_algo" in scheme:
        return "modelopt"
    unnamed = "awq" if "w_bit" in scheme or "zero_point" in scheme else "gptq" if "bits" in scheme else None
    return scheme.choice("quant_method", READERS, unnamed)
