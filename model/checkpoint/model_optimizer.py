"""NVIDIA Model Optimizer: NVFP4 and FP8. Its tensor scales multiply."""

import torch

from cutlass_plans.weights import Encoding, Weight

from ..architectures.parts import Matrix
from ..settings import Settings
from .reader import Reader, Storage, fp8_storage, fp8_weight, nvfp4_storage, nvfp4_weight
from .tensors import Module

_NVFP4_NAMES = ("weight", "weight_scale_2", "input_scale")
_W4A4, _W4A16, _FP8 = Storage(Encoding("nvfp4"), fp4_inputs=True), Storage(Encoding("nvfp4")), Storage(Encoding("fp8"))
_ALGORITHMS = {
    "nvfp4": [_W4A4, _W4A16],
    "w4a16_nvfp4": [_W4A16],
    "fp8": [_FP8],
    "fp8_per_channel_per_token": [_FP8],
    "mixed_precision": [_W4A4, _W4A16, _FP8],
    "none": [],  # only the KV cache is quantized
}


class ModelOptimizer(Reader):
    producer = "Model Optimizer"

    def __init__(self, scheme: Settings) -> None:
        self._scheme = scheme = scheme.section("quantization") if "quantization" in scheme else scheme
        self._possible = _ALGORITHMS[scheme.choice("quant_algo", _ALGORITHMS, "none")]
        self.wants_fp8_cache = "kv_cache_quant_algo" in scheme or "kv_cache_scheme" in scheme

    def possible(self, matrix: Matrix) -> list[Storage]:
        return self._possible

    def ignored(self) -> list[str]:
        return self._scheme.items("ignore", str) + self._scheme.items("exclude_modules", str)

    def storage(self, module: Module) -> Storage:
        return nvfp4_storage(module, *_NVFP4_NAMES) if module.dtype("weight") == torch.uint8 else fp8_storage(module)

    def weight(self, module: Module, device: torch.device) -> Weight:
        if module.dtype("weight") == torch.uint8:
            return nvfp4_weight(module, *_NVFP4_NAMES, device, divisors=False)
        return fp8_weight(module, device)
