"""AutoRound's own format: GPTQ's or AWQ's tensors, under a config of its own."""

import torch

from cutlass_plans.weights import Weight

from ..settings import Settings
from .awq import Awq
from .gptq import Gptq
from .reader import Scheme
from .tensors import Module, own_name


class AutoRound(Gptq):
    quantizer = "AutoRound"

    def __init__(self, config: Settings) -> None:
        for key in ("rotation_config", "hadamard_config", "transform_config"):
            config.forbid(key, "rotated activations")
        extra = config.section("extra_config")  # by a layer's name, or by a regular expression
        overrides = {f"re:(?:{key})$": extra.section(key) for key in extra.values if not _is_elsewhere(key)}
        quantized = {pattern: own if own.integer("bits", 4) < 16 else None for pattern, own in overrides.items()}
        for each in (config, *filter(None, quantized.values())):
            each.choice("data_type", ["int", "int_sym", "int_asym"], "int")

        # Older files have the packing under `backend`.
        key = "backend" if "packing_format" not in config and config.get("backend") != "auto" else "packing_format"
        packing = str(config.get(key, "auto_round:auto_gptq")).lower()
        if packing != "auto_round" and not any(known in packing for known in ("gptq", "awq", "exllamav2")):
            config.refuse(key, "auto_round, or that with :auto_gptq, :gptqmodel or :auto_awq")
        self._configure(config, quantized, zeros_less_one="gptq" in packing and "gptqmodel" not in packing)
        self._awq = None
        if "awq" in packing:
            self._awq, self._zero_points = Awq(Settings({"group_size": config.get("group_size")})), "integer"

    def scheme(self, module: Module) -> Scheme:
        return self._awq.scheme(module) if self._awq else super().scheme(module)

    def weight(self, module: Module, device: torch.device) -> Weight:
        return self._awq.weight(module, device) if self._awq else super().weight(module, device)


def _is_elsewhere(key: str) -> bool:
    """Whether it names a layer outside the text model, such as one of a vision tower, which is never loaded."""
    return key.replace(".", "_").isidentifier() and key.count(".") > 1 and not own_name(key).startswith("model.layers.")
