"""GPTQ, v1 and v2: INT4 packed along the inputs, whose groups `desc_act` scatters."""

import torch

from cutlass_plans.weights import Encoding, Weight, ZeroPoints, ceil_div, split_nibbles

from ..architectures.parts import Matrix
from ..settings import Settings
from .reader import Reader, Scheme, check_groups, group_index, int4_encoding, int4_group
from .tensors import FLOATS, Module

_FORMATS = ("gptq", "gptq_v2")


class Gptq(Reader):
    quantizer = "GPTQ"

    def __init__(self, config: Settings) -> None:
        # `dynamic` has settings of their own for the layers that a pattern matches.
        dynamic = config.section("dynamic")
        self._configs = [config, *(dynamic.section(key).with_defaults(config.values) for key in dynamic.values)]
        self._ignored = [f"re:{key[2:]}" for key in dynamic.values if key.startswith("-:")]
        for each in self._configs:
            if each.integer("bits") != 4:
                each.refuse("bits", "4")
            int4_group(each)
        config.forbid("is_marlin_format", "weights that were repacked for Marlin")
        config.forbid("rotation", "rotated activations")
        config.forbid("adapter", "adapters")
        version = config.choice("checkpoint_format" if "checkpoint_format" in config else "format", _FORMATS, "gptq")
        if config.choice("format", _FORMATS, version) != version:
            config.refuse("format", f"the same as checkpoint_format, {version}")
        self._zeros_less_one = version == "gptq"
        self._act_order = any(each.flag("desc_act") for each in self._configs)
        self._zero_points: ZeroPoints = "none" if all(each.flag("sym", True) for each in self._configs) else "integer"

    def possible(self, matrix: Matrix) -> list[Scheme]:
        k = matrix.shape[1]
        encodings = (Encoding.int4(int4_group(each) or k, k, self._zero_points) for each in self._configs)
        return [Scheme(encoding, self._act_order) for encoding in encodings]

    def ignored(self) -> list[str]:
        return self._ignored

    def scheme(self, module: Module) -> Scheme:
        n, k = module.shape
        module.expect("qweight", [torch.int32], (check_groups(module, "qweight", 8), n))
        groups = module.expect("scales", FLOATS, (None, n)).shape[0]
        module.expect("qzeros", [torch.int32], (groups, ceil_div(n, 8)))
        if self._act_order or "g_idx" in module:
            module.expect("g_idx", [torch.int32, torch.int64], (k,))
        return Scheme(int4_encoding(module, "scales", groups, self._zero_points), self._act_order)

    def weight(self, module: Module, device: torch.device) -> Weight:
        codes = module.read("qweight", device).T.contiguous().view(torch.uint8)
        scales = module.read("scales", device).T.contiguous()
        zeros = split_nibbles(module.read("qzeros", device).view(torch.uint8))[:, : module.shape[0]].T.contiguous()
        if self._zeros_less_one:
            zeros = (zeros + 1) & 15  # a zero point of 0 is stored as 15
        symmetric = self._zero_points == "none" and bool((zeros == 8).all())
        if self._zero_points == "none" and not symmetric and (zeros == (9 if self._zeros_less_one else 7)).all():
            other = "gptq_v2" if self._zeros_less_one else "gptq"
            module.refuse("qzeros", f"has the zero points of a symmetric {other} file; set checkpoint_format to that")
        index = group_index(module, "g_idx", scales.shape[1], device)
        return Weight("int4", codes, scales, None if symmetric else zeros, group_index=index)
