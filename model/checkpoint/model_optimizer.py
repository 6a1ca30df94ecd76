"""NVIDIA Model Optimizer: NVFP4 and FP8. Its tensor scales multiply."""

from itertools import chain

import torch

from cutlass_plans.weights import Encoding, Weight

from ..architectures.parts import Matrix
from ..settings import Settings
from .cache_scales import declared_cache
from .fp8 import BLOCK_WIDTH, FP8, FP8_BLOCK, fp8_scheme, fp8_weight
from .nvfp4 import nvfp4_scheme, nvfp4_weight
from .reader import PLAIN, Reader, Scheme
from .tensors import Module, own_name

_NVFP4_NAMES = ("weight", "weight_scale_2", "input_scale")
_W4A4, _W4A16 = Scheme(Encoding("nvfp4"), fp4_inputs=True), Scheme(Encoding("nvfp4"))
_ALGORITHMS = {
    "nvfp4": [_W4A4, _W4A16],
    "w4a16_nvfp4": [_W4A16],
    "fp8": [FP8],
    "fp8_per_channel_per_token": [FP8],
    "fp8_pb_wo": [FP8_BLOCK],
    "none": [],  # only the KV cache is quantized
}


class ModelOptimizer(Reader):
    quantizer = "Model Optimizer"

    def __init__(self, config: Settings) -> None:
        self._config = config = config.section("quantization") if "quantization" in config else config
        algorithm = config.choice("quant_algo", [*_ALGORITHMS, "mixed_precision"], "none")
        listed = config.section("quantized_layers")
        self._by_module = {
            module: _ALGORITHMS[listed.section(name).choice("quant_algo", _ALGORITHMS)]
            for name in listed.values
            if (module := own_name(name)).startswith(("model.layers.", "lm_head"))
        }
        mixed = list(self._by_module.values()) or list(_ALGORITHMS.values())
        self._possible = _ALGORITHMS.get(algorithm, list(dict.fromkeys(chain.from_iterable(mixed))))
        self.fp8_blocks = [(128, BLOCK_WIDTH)] if FP8_BLOCK in self._possible else []
        self.cache = declared_cache(config)

    def possible(self, matrix: Matrix) -> list[Scheme]:
        return self._possible

    def ignored(self) -> list[str]:
        return self._config.items("ignore", str) + self._config.items("exclude_modules", str)

    def predicted(self, matrix: Matrix) -> Scheme:
        if not self._by_module:
            return super().predicted(matrix)
        name = matrix.name
        while name and name not in self._by_module:  # experts are listed one by one, or as a whole
            name = name.rpartition(".")[0]
        return next(iter(self._by_module.get(name, [])), PLAIN)

    def scheme(self, module: Module) -> Scheme:
        if module.dtype("weight") == torch.uint8:
            return nvfp4_scheme(module, *_NVFP4_NAMES)
        return fp8_scheme(module, self.fp8_blocks)

    def weight(self, module: Module, device: torch.device) -> Weight:
        if module.dtype("weight") == torch.uint8:
            return nvfp4_weight(module, *_NVFP4_NAMES, device, divisors=False)
        return fp8_weight(module, self.fp8_blocks, device)
