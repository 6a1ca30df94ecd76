"""NVIDIA Model Optimizer: NVFP4 and FP8. Its tensor scales multiply."""

import torch

from cutlass_plans.weights import Encoding, Weight

from ..architectures.parts import Matrix
from ..settings import Settings
from .reader import Reader, Scheme, fp8_scheme, fp8_weight, nvfp4_scheme, nvfp4_weight
from .tensors import Module

_NVFP4_NAMES = ("weight", "weight_scale_2", "input_scale")
_W4A4, _W4A16, _FP8 = Scheme(Encoding("nvfp4"), fp4_inputs=True), Scheme(Encoding("nvfp4")), Scheme(Encoding("fp8"))
_ALGORITHMS = {
    "nvfp4": [_W4A4, _W4A16],
    "w4a16_nvfp4": [_W4A16],
    "fp8": [_FP8],
    "fp8_per_channel_per_token": [_FP8],
    "mixed_precision": [_W4A4, _W4A16, _FP8],
    "none": [],  # only the KV cache is quantized
}


class ModelOptimizer(Reader):
    quantizer = "Model Optimizer"

    def __init__(self, config: Settings) -> None:
        self._config = config = config.section("quantization") if "quantization" in config else config
        self._possible = _ALGORITHMS[config.choice("quant_algo", _ALGORITHMS, "none")]
        self.wants_fp8_cache = "kv_cache_quant_algo" in config or "kv_cache_scheme" in config

    def possible(self, matrix: Matrix) -> list[Scheme]:
        return self._possible

    def ignored(self) -> list[str]:
        return self._config.items("ignore", str) + self._config.items("exclude_modules", str)

    def scheme(self, module: Module) -> Scheme:
        return nvfp4_scheme(module, *_NVFP4_NAMES) if module.dtype("weight") == torch.uint8 else fp8_scheme(module)

    def weight(self, module: Module, device: torch.device) -> Weight:
        if module.dtype("weight") == torch.uint8:
            return nvfp4_weight(module, *_NVFP4_NAMES, device, divisors=False)
        return fp8_weight(module, device)
