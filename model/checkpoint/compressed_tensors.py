"""compressed-tensors, as llmcompressor writes it: NVFP4, MXFP4, INT4 and FP8. Its tensor scales divide."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_plans.weights import Encoding, Weight, ZeroPoints, ceil_div, split_nibbles

from ..architectures.parts import Matrix
from ..settings import Settings
from .cache_scales import declared_cache
from .fp8 import BLOCK_WIDTH, FP8, FP8_BLOCK, Block, declared_block, fp8_scheme, fp8_weight
from .int4 import declared_group, group_index, group_size
from .nvfp4 import nvfp4_scheme, nvfp4_weight
from .patterns import matches_layer
from .reader import PLAIN, Reader, Scheme, check_groups
from .tensors import FLOATS, Module

_NVFP4_NAMES = ("weight_packed", "weight_global_scale", "input_global_scale")
_FORMAT_NAMES = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "int4": "pack-quantized",
    "fp8": "float-quantized",
}
_READABLE = (*_FORMAT_NAMES.values(), "naive-quantized", "mixed-precision", "dense")


class CompressedTensors(Reader):
    quantizer = "compressed-tensors"
    input_scale_name = "input_global_scale"

    def __init__(self, config: Settings) -> None:
        config.choice("format", _READABLE, "dense")
        config.section("sparsity_config").choice("format", ["dense"], "dense")
        transforms = config.section("transform_config").section("config_groups")
        for name in transforms.values:
            for use in transforms.section(name).items("apply", dict):
                if not str(use.get("location")).startswith("weight_"):  # those are already in the weights
                    transforms.refuse(name, "no transform of the activations: mirgemm does not apply them")
        groups = config.section("config_groups")
        self._groups = [group for group in map(groups.section, groups.values) if "weights" in group]
        self._config, self.cache = config, declared_cache(config)
        declared = [_declared(group, 128) for group in self._groups]
        weights = [(group.section("weights"), scheme) for group, scheme in zip(self._groups, declared, strict=True)]
        self.fp8_blocks = [_block(settings) for settings, scheme in weights if scheme == FP8_BLOCK]
        self._int4_groups = [_int4_group(settings) for settings, scheme in weights if scheme.encoding.format == "int4"]
        self._mxfp4_inputs = Scheme(Encoding("mxfp4"), fp4_inputs=True) in declared
        # A lost weight_zero_point or weight_g_idx would pass for a valid layer, but for the config.
        int4 = [scheme for scheme in declared if scheme.encoding.format == "int4"]
        self._needs_zeros = bool(int4) and all(scheme.encoding.zero_points != "none" for scheme in int4)
        self._needs_order = bool(int4) and all(scheme.act_order for scheme in int4)

    def possible(self, matrix: Matrix) -> list[Scheme]:
        return [_declared(group, matrix.shape[1]) for group in self._groups]

    def predicted(self, matrix: Matrix) -> Scheme:
        if matrix.role in ("projection", "head") and not matches_layer(self._config.items("ignore", str), matrix.name):
            for name in (matrix.name, "Linear"):  # a target by name goes before one by class
                for group in self._groups:
                    if matches_layer(group.items("targets", str), name):
                        return _declared(group, matrix.shape[1])
        return PLAIN

    def scheme(self, module: Module) -> Scheme:
        n, k = module.shape
        module.optional("weight_shape", [torch.int64, torch.int32], (2,))
        module.known.add("input_zero_point")  # the activations stay BF16, or are symmetric
        match _format(module):
            case "fp8":
                return fp8_scheme(module, self.fp8_blocks)
            case "nvfp4":
                return nvfp4_scheme(module, *_NVFP4_NAMES)
            case "mxfp4":
                module.expect("weight_packed", [torch.uint8], (n, k // 2))
                blocks = check_groups(module, "weight_packed", 32)
                module.expect("weight_scale", [torch.uint8, torch.float8_e8m0fnu], (n, blocks))
                return Scheme(Encoding("mxfp4"), fp4_inputs=self._mxfp4_inputs)
        module.expect("weight_packed", [torch.int32], (n, check_groups(module, "weight_packed", 8)))
        groups = module.expect("weight_scale", FLOATS, (n, None)).shape[1]
        zero_points: ZeroPoints = "integer" if self._needs_zeros or "weight_zero_point" in module else "none"
        if zero_points != "none":
            packed = module.dtype("weight_zero_point") != torch.int8  # older versions did not pack them
            module.expect("weight_zero_point", [torch.int32, torch.int8], (ceil_div(n, 8) if packed else n, groups))
        if act_order := self._needs_order or "weight_g_idx" in module:
            module.expect("weight_g_idx", [torch.int32, torch.int64], (k,))
        size = group_size(module, "weight_scale", groups, self._int4_groups)
        return Scheme(Encoding.int4(size, k, zero_points), act_order)

    def weight(self, module: Module, device: torch.device) -> Weight:
        if "weight_shape" in module:
            shape = module.read("weight_shape", torch.device("cpu")).tolist()
            if shape != list(module.shape):
                module.refuse("weight_shape", f"holds {shape}; config.json calls for {list(module.shape)}")
        match _format(module):
            case "fp8":
                return fp8_weight(module, self.fp8_blocks, device)
            case "nvfp4":
                return nvfp4_weight(module, *_NVFP4_NAMES, device, divisors=True)
            case "mxfp4":
                exponents = module.tensors.read_e8m0(module.path("weight_scale"), device)
                return Weight("mxfp4", module.read("weight_packed", device), exponents)
        codes, scales = module.read("weight_packed", device).view(torch.uint8), module.read("weight_scale", device)
        size = group_size(module, "weight_scale", scales.shape[1], self._int4_groups)
        index = group_index(module, "weight_g_idx", size, device)
        return Weight("int4", codes, scales, _zeros(module, device), group_index=index, group=size)


def _format(module: Module) -> str:
    if "weight_packed" not in module and "weight" in module:
        return "fp8"
    if module.dtype("weight_packed") != torch.uint8:
        return "int4"
    return "mxfp4" if module.dtype("weight_scale") in (torch.uint8, torch.float8_e8m0fnu) else "nvfp4"


def _zeros(module: Module, device: torch.device) -> Tensor | None:
    if "weight_zero_point" not in module:
        return None
    zeros = module.read("weight_zero_point", device)
    if zeros.dtype == torch.int8:
        return (zeros + 8).to(torch.uint8)
    by_group = zeros.T.flatten().view(torch.uint8).view(zeros.shape[1], -1)
    return split_nibbles(by_group)[:, : module.shape[0]].T.contiguous()


def _declared(group: Settings, k: int) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    kind, bits = weights.choice("type", ["int", "float"], "int"), weights.integer("num_bits", 8)
    if (kind, bits) == ("float", 8):
        strategy = weights.choice("strategy", ["tensor", "channel", "block", "group"], "tensor")
        return FP8 if strategy in ("tensor", "channel") else FP8_BLOCK
    if bits != 4:
        weights.refuse("num_bits", "4, or 8 for floats")
    if kind == "float":
        if weights.integer("group_size") not in (16, 32):
            weights.refuse("group_size", "16 for NVFP4 or 32 for MXFP4")
        fp4_inputs = (inputs.get("type"), inputs.get("num_bits")) == ("float", 4)
        return Scheme(Encoding("nvfp4" if weights.integer("group_size") == 16 else "mxfp4"), fp4_inputs=fp4_inputs)
    size = _int4_group(weights) or k
    zero_points: ZeroPoints = "none" if weights.flag("symmetric", True) else "integer"
    return Scheme(
        Encoding.int4(size, k, zero_points), str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
    )


def _int4_group(weights: Settings) -> int | None:
    return declared_group(weights) if weights.choice("strategy", ["group", "channel"], "group") == "group" else None


def _block(weights: Settings) -> Block:
    if weights.choice("strategy", ["block", "group"]) == "block":
        return declared_block(weights, "block_structure")
    if weights.integer("group_size") != BLOCK_WIDTH:
        weights.refuse("group_size", f"{BLOCK_WIDTH} for FP8")
    return 1, BLOCK_WIDTH


def quantization_config(format: str, group: int, plain: Sequence[str]) -> dict[str, Any]:
    """The config of a checkpoint whose linear layers, but for `plain`, are as `quantize` makes them."""
    own: dict[str, dict[str, Any]] = {
        "nvfp4": {"type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
        "mxfp4": {"type": "float", "strategy": "group", "scale_dtype": "torch.uint8"},
        "int4": {"type": "int", "strategy": "group"},
        "fp8": {"type": "float", "strategy": "channel", "num_bits": 8, "group_size": None},
    }
    weights = {"num_bits": 4, "group_size": group, "symmetric": True, "dynamic": False} | own[format]
    name = _FORMAT_NAMES[format]
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"format": name, "targets": ["Linear"], "weights": weights}},
        "ignore": list(plain),
    }


def spelled(weight: Weight) -> dict[str, Tensor]:
    """The tensors of a weight that is plain or that `quantize` made, by their last names."""
    if weight.scales is None:
        scale = {} if weight.row_scale is None else {"weight_scale": weight.row_scale[:, None].bfloat16()}
        return {"weight": weight.codes, **scale}
    tensors = {"weight_packed": weight.codes, "weight_scale": weight.scales}
    if weight.format == "int4":
        tensors |= {"weight_packed": weight.codes.view(torch.int32), "weight_shape": torch.tensor(weight.shape)}
    if weight.row_scale is not None:
        tensors["weight_global_scale"] = 1 / weight.row_scale
    return tensors
