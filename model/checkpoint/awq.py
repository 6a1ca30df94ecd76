"""AutoAWQ's GEMM layout: INT4 with zero points, packed along the outputs."""

import torch

from cutlass_plans.weights import Encoding, Weight

from ..architectures.parts import Matrix
from ..settings import Settings
from .int4 import declared_group, group_size
from .reader import Reader, Scheme
from .tensors import FLOATS, Module


class Awq(Reader):
    quantizer = "AWQ"

    def __init__(self, config: Settings) -> None:
        self._config = config = config.with_defaults({"group_size": config.get("q_group_size")})
        bits = "w_bit" if "w_bit" in config else "bits"
        if config.integer(bits, 4) != 4:
            config.refuse(bits, "4")
        for key in ("version", "format", "checkpoint_format"):  # other layouts have tensors of the same shapes
            config.choice(key, ["gemm"], "gemm")
        if "llm" in str(config.get("backend")).lower():
            config.refuse("backend", "autoawq")
        self._group = declared_group(config)

    def possible(self, matrix: Matrix) -> list[Scheme]:
        k = matrix.shape[1]
        return [Scheme(Encoding.int4(self._group or k, k, "integer"))]

    def ignored(self) -> list[str]:
        return self._config.items("modules_to_not_convert", str)

    def scheme(self, module: Module) -> Scheme:
        n, k = module.shape
        module.expect("qweight", [torch.int32], (k, n // 8))
        if n % 8 or k % 2:
            module.refuse("qweight", f"cannot hold {n} outputs of {k} inputs; expected multiples of 8 and of 2")
        groups = module.expect("scales", FLOATS, (None, n)).shape[0]
        module.expect("qzeros", [torch.int32], (groups, n // 8))
        return Scheme(Encoding.int4(group_size(module, "scales", groups, [self._group]), k, "integer"))

    def weight(self, module: Module, device: torch.device) -> Weight:
        codes, scales, zeros = (module.read(key, device) for key in ("qweight", "scales", "qzeros"))
        return Weight.from_awq(codes, scales, zeros, group=group_size(module, "scales", len(scales), [self._group]))
