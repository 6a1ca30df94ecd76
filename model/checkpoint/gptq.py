"""GPTQ, v1 and v2: INT4 packed along the inputs, whose groups `desc_act` scatters."""

from collections.abc import Mapping

import torch

from cutlass_plans.weights import Encoding, Weight, ZeroPoints, ceil_div, split_nibbles

from ..architectures.parts import Matrix
from ..settings import Settings
from .int4 import declared_group, group_index, group_size
from .patterns import matches_layer
from .reader import PLAIN, Reader, Scheme, check_groups
from .tensors import FLOATS, Module

_FORMATS = ("gptq", "gptq_v2")


class Gptq(Reader):
    quantizer = "GPTQ"

    def __init__(self, config: Settings) -> None:
        dynamic = config.section("dynamic")  # by pattern: "-:" leaves layers out, and others have settings of their own
        overrides = {
            f"re:{key.removeprefix('-:').removeprefix('+:')}": None if key.startswith("-:") else dynamic.section(key)
            for key in dynamic.values
        }
        config.forbid("is_marlin_format", "weights that were repacked for Marlin")
        config.forbid("rotation", "rotated activations")
        config.forbid("adapter", "adapters")
        version = config.choice("checkpoint_format" if "checkpoint_format" in config else "format", _FORMATS, "gptq")
        if config.choice("format", _FORMATS, version) != version:
            config.refuse("format", f"the same as checkpoint_format, {version}")
        self._configure(config, overrides, zeros_less_one=version == "gptq")

    def _configure(self, config: Settings, overrides: Mapping[str, Settings | None], zeros_less_one: bool) -> None:
        """`overrides` has the settings of the layers that a pattern matches, or None if they are not quantized."""
        self._config, self._zeros_less_one = config, zeros_less_one
        self._overrides = {pattern: own and own.with_defaults(config.values) for pattern, own in overrides.items()}
        configs = [config, *filter(None, self._overrides.values())]
        for each in configs:
            if each.integer("bits") != 4:
                each.refuse("bits", "4")
        self._groups = list(dict.fromkeys(map(declared_group, configs)))
        self._act_order = any(each.flag("desc_act") for each in configs)
        self._zero_points: ZeroPoints = "none" if all(each.flag("sym", True) for each in configs) else "integer"

    def possible(self, matrix: Matrix) -> list[Scheme]:
        return [self._scheme(group, matrix.shape[1]) for group in self._groups]

    def predicted(self, matrix: Matrix) -> Scheme:
        in_layer = matrix.role == "projection" and matrix.name.startswith("model.layers.")  # it works layer by layer
        usual = in_layer or (matrix.role == "head" and self._config.flag("lm_head"))
        config = self._settings(matrix.name, self._config if usual else None)
        return self._scheme(declared_group(config), matrix.shape[1]) if config else PLAIN

    def scheme(self, module: Module) -> Scheme:
        n, k = module.shape
        module.expect("qweight", [torch.int32], (check_groups(module, "qweight", 8), n))
        groups = module.expect("scales", FLOATS, (None, n)).shape[0]
        module.expect("qzeros", [torch.int32], (groups, ceil_div(n, 8)))
        if self._act_order or "g_idx" in module:
            module.expect("g_idx", [torch.int32, torch.int64], (k,))
        return self._scheme(self._group_size(module, groups), k)

    def weight(self, module: Module, device: torch.device) -> Weight:
        codes = module.read("qweight", device).T.contiguous().view(torch.uint8)
        scales, words = module.read("scales", device).T.contiguous(), module.read("qzeros", device)
        if self._zeros_less_one:  # v1 subtracts from whole words, so a zero point of 0 borrows from the next one
            words = words + 0x11111111
        zeros = split_nibbles(words.view(torch.uint8))[:, : module.shape[0]].T.contiguous()
        symmetric = self._zero_points == "none" and bool((zeros == 8).all())
        if self._zero_points == "none" and not symmetric and (zeros == (9 if self._zeros_less_one else 7)).all():
            other = "gptq_v2" if self._zeros_less_one else "gptq"
            module.refuse("qzeros", f"has the zero points of a symmetric {other} file; set checkpoint_format to that")
        size = self._group_size(module, scales.shape[1])
        index = group_index(module, "g_idx", size, device)
        return Weight("int4", codes, scales, None if symmetric else zeros, group_index=index, group=size)

    def _scheme(self, group: int | None, k: int) -> Scheme:
        return Scheme(Encoding.int4(group or k, k, self._zero_points), self._act_order)

    def _settings(self, name: str, default: Settings | None) -> Settings | None:
        """Those of the first pattern that matches the layer."""
        return next((own for pattern, own in self._overrides.items() if matches_layer([pattern], name)), default)

    def _group_size(self, module: Module, groups: int) -> int:
        own = self._settings(module.name, None) if len(self._groups) > 1 else None
        return group_size(module, "scales", groups, [declared_group(own or self._config), *self._groups])
