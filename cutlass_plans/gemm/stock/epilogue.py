"""What a stock kernel's own epilogue cannot do, as a second launch: pair gate with up, or give float32."""

from functools import cache

import torch
from torch import Tensor

from ...runtime.kernel import Kernel
from ...runtime.triton_kernel import TritonFunction
from ...weights.encoding import Gate, ceil_div
from ...weights.packing import GATE_ROWS, Form
from ..spec import Spec

_BLOCK = 1024
_TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32"}


class SeparateEpilogue:
    """The GEMM writes its scaled and biased sums to a workspace, in BF16, and this makes the result of them."""

    def __init__(self, spec: Spec) -> None:
        form = spec.form
        self._spec, self._function = spec, _function(form.gate is not None, spec.out_dtype)
        self._shape = (spec.tokens, form.out_features * (2 if form.gate else 1))
        self.workspace_bytes = 2 * self._shape[0] * self._shape[1]

    @staticmethod
    def is_needed(spec: Spec) -> bool:
        return spec.form.gate is not None or spec.out_dtype != torch.bfloat16

    @staticmethod
    def kernels(form: Form, arch: str) -> list[Kernel]:
        dtypes = (dtype for dtype in _TYPES if SeparateEpilogue.is_needed(Spec(1, form, dtype)))
        return [_function(form.gate is not None, dtype).kernel(arch) for dtype in dtypes]

    def sums_in(self, workspace: Tensor) -> Tensor:
        return workspace[: self.workspace_bytes].view(torch.bfloat16).view(self._shape)

    def __call__(self, sums: Tensor, out: Tensor) -> None:
        (tokens, width), spec = out.shape, self._spec
        arguments = (out, sums, out.stride(0), width, int(spec.accumulate), *(spec.form.gate or Gate()))
        self._function.launch((tokens, ceil_div(width, _BLOCK)), *arguments)


@cache
def _function(gated: bool, dtype: torch.dtype) -> TritonFunction:
    return TritonFunction.of(
        "cutlass_plans.gemm.stock.triton_epilogue:epilogue",
        f"*{_TYPES[dtype]}:16 *bf16:16 i64:8 i32:8 i32 fp32 fp32 fp32 fp32",
        GATE_ROWS=GATE_ROWS if gated else 0,
        BLOCK=_BLOCK,
    )
