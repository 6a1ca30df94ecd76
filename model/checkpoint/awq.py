"""AutoAWQ's GEMM layout: INT4 with zero points, packed along the outputs."""

import torch

from cutlass_plans.weights import Encoding, Weight

from ..architectures.parts import Matrix
from ..settings import Settings
from .reader import Reader, Storage, int4_encoding, int4_group
from .tensors import FLOATS, Module


class Awq(Reader):
    producer = "AWQ"

    def __init__(self, scheme: Settings) -> None:
        self._scheme = scheme = scheme.with_defaults({"group_size": scheme.get("q_group_size")})
        bits = "w_bit" if "w_bit" in scheme else "bits"
        if scheme.integer(bits, 4) != 4:
            scheme.refuse(bits, "4")
        for key in ("version", "format", "checkpoint_format"):  # other layouts have tensors of the same shapes
            scheme.choice(key, ["gemm"], "gemm")
        if "llm" in str(scheme.get("backend")).lower():
            scheme.refuse("backend", "autoawq")
        self._group = int4_group(scheme)

    def possible(self, matrix: Matrix) -> list[Storage]:
        k = matrix.shape[1]
        return [Storage(Encoding.int4(self._group or k, k, "integer"))]

    def ignored(self) -> list[str]:
        return self._scheme.items("modules_to_not_convert", str)

    def storage(self, module: Module) -> Storage:
        n, k = module.shape
        module.expect("qweight", [torch.int32], (k, n // 8))
        if n % 8 or k % 2:
            module.refuse("qweight", f"cannot hold {n} outputs of {k} inputs; expected multiples of 8 and of 2")
        groups = module.expect("scales", FLOATS, (None, n)).shape[0]
        module.expect("qzeros", [torch.int32], (groups, n // 8))
        return Storage(int4_encoding(module, "scales", groups, "integer"))

    def weight(self, module: Module, device: torch.device) -> Weight:
        return Weight.from_awq(*(module.read(key, device) for key in ("qweight", "scales", "qzeros")))
