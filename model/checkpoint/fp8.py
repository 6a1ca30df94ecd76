"""FP8, with a scale for the tensor, for each output or for each block; and `quant_method: fp8`, as Qwen publishes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from cutlass_plans.weights import FORMATS, Encoding, Weight, ceil_div

from ..architectures.parts import Matrix
from ..settings import Settings
from .cache_scales import declared_cache
from .reader import Reader, Scheme
from .tensors import FLOATS, SCALAR, SCALE_TYPES, Module

Block = tuple[int, int]  # the outputs and the inputs that share a scale

FP8, FP8_BLOCK = Scheme(Encoding("fp8")), Scheme(Encoding("fp8_block"))
BLOCK_WIDTH = FORMATS["fp8_block"].group


class Fp8(Reader):
    """Its `weight_scale_inv` multiplies, despite the name. Older files call a tensor's scale `weight_scale`."""

    quantizer = "an FP8 quantizer"

    def __init__(self, config: Settings) -> None:
        config.choice("fmt", ["e4m3"], "e4m3")
        config.choice("expert_dtype", ["fp8"], "fp8")
        self._config, self.cache = config, declared_cache(config)
        self.fp8_blocks = [declared_block(config, "weight_block_size")] if "weight_block_size" in config else []

    def possible(self, matrix: Matrix) -> list[Scheme]:
        return [FP8_BLOCK if self.fp8_blocks else FP8]

    def ignored(self) -> list[str]:
        return self._config.items("modules_to_not_convert", str) + self._config.items("ignored_layers", str)

    def scheme(self, module: Module) -> Scheme:
        module.optional("activation_scale", FLOATS, *SCALAR)  # the activations stay BF16
        return fp8_scheme(module, self.fp8_blocks, _scale_name(module))

    def weight(self, module: Module, device: torch.device) -> Weight:
        return fp8_weight(module, self.fp8_blocks, device, _scale_name(module))


def _scale_name(module: Module) -> str:
    return "weight_scale" if "weight_scale" in module else "weight_scale_inv"


def declared_block(config: Settings, key: str) -> Block:
    match config.get(key):
        case [int(height), int(width)] if height > 0 and width == BLOCK_WIDTH:
            return height, width
    config.refuse(key, f"blocks of {BLOCK_WIDTH} inputs, such as [128, {BLOCK_WIDTH}]")


def block_grid(shape: tuple[int, int], block: Block) -> tuple[int, int]:
    """The shape of a matrix's scales. Blocks at its edges may be short."""
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def with_block_scales(codes: Tensor, scales: Tensor, block: Block) -> Weight:
    return Weight("fp8_block", codes, scales.repeat_interleave(block[0], 0)[: len(codes)])


def fp8_scheme(module: Module, blocks: Iterable[Block], scale: str = "weight_scale") -> Scheme:
    n, by_block = module.shape[0], _block_shapes(module, blocks)
    module.expect("weight", [torch.float8_e4m3fn], module.shape)
    module.optional("input_scale", FLOATS, *SCALAR)  # the activations stay BF16
    return FP8_BLOCK if module.expect(scale, SCALE_TYPES, *by_block, (n, 1), (n,), *SCALAR).shape in by_block else FP8


def fp8_weight(module: Module, blocks: Iterable[Block], device: torch.device, scale: str = "weight_scale") -> Weight:
    codes, scales = module.read("weight", device), module.tensors.read_scales(module.path(scale), device)
    if scales.numel() == 1:
        module.tensors.check_tensor_scale(module.path(scale), scales.item(), codes)
    if block := _block_shapes(module, blocks).get(tuple(scales.shape)):
        return with_block_scales(codes, scales.view(block_grid(module.shape, block)), block)
    return Weight("fp8", codes, row_scale=scales.flatten())


def _block_shapes(module: Module, blocks: Iterable[Block]) -> dict[tuple[int, ...], Block]:
    """The block that each shape of scales stands for. Model Optimizer adds two axes, or drops all from one scale."""
    shapes: dict[tuple[int, ...], Block] = {}
    for block in blocks:
        n, k = block_grid(module.shape, block)
        shapes |= dict.fromkeys([(n, k), (n, 1, k, 1), *(SCALAR if n == k == 1 else ())], block)
    return shapes
