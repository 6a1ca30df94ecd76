"""What a stock kernel's own epilogue cannot do, as a second launch: pair gate with up, or give float32."""

from collections.abc import Iterable
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from ...runtime.kernel import Kernel
from ...runtime.trial import Failure, put_on_trial
from ...runtime.triton_kernel import TritonFunction, TritonKernel
from ...weights.encoding import Encoding, Gate, ceil_div
from ...weights.packing import GATE_ROWS, Form
from ..reference import apply_gate
from ..spec import Spec

_BLOCK = 1024
_TYPES = {torch.bfloat16: "bf16", torch.float32: "fp32"}
_SOURCE = "cutlass_plans.gemm.stock.triton_epilogue:epilogue"
_TOLERANCE = 1e-2  # of the result's norm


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


def try_epilogues(kernels: Iterable[Kernel], device: int) -> None:
    """Raises a PlanError if one of the separate epilogues among these kernels is wrong on the device."""
    ours = [kernel for kernel in kernels if isinstance(kernel, TritonKernel) and kernel.function.path == _SOURCE]
    put_on_trial(ours, device, partial(first_failure, f"cuda:{device}"))


def first_failure(device: str, kernels: list[Kernel]) -> Failure | None:
    for kernel, gate, dtype in product(kernels, (None, Gate.clamped(2)), _TYPES):
        if kernel == _function(gate is not None, dtype).kernel(kernel.arch):
            error = _error(gate, dtype, device)
            if not error <= _TOLERANCE:
                how = f"its relative error is {error:.2g}, where {_TOLERANCE} is allowed"
                return Failure(kernel.name, [kernel], how)
    return None


def _error(gate: Gate | None, dtype: torch.dtype, device: str) -> float:
    tokens, width = 3, _BLOCK + GATE_ROWS
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    sums, residual = 2 * noise(tokens, width * (2 if gate else 1)).bfloat16(), noise(tokens, width).to(dtype)
    values = apply_gate(gate, *sums.unflatten(1, (-1, 2, GATE_ROWS)).unbind(2)).flatten(1) if gate else sums
    expected, out = residual.float() + values, residual.to(device, copy=True)
    spec = Spec(tokens, Form(Encoding("nvfp4"), 64, width, gate), dtype, accumulate=True)
    SeparateEpilogue(spec)(sums.to(device), out)
    return float((out.cpu() - expected).norm() / expected.norm())


@cache
def _function(gated: bool, dtype: torch.dtype) -> TritonFunction:
    return TritonFunction.of(
        _SOURCE,
        f"*{_TYPES[dtype]}:16 *bf16:16 i64:8 i32:8 i32 fp32 fp32 fp32 fp32",
        GATE_ROWS=GATE_ROWS if gated else 0,
        BLOCK=_BLOCK,
    )
