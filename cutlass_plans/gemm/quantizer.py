"""Makes the FP8 input of a GEMM, for those who have no kernel of their own that writes it."""

from functools import cache

import torch
from torch import Tensor

from ..runtime.kernel import Kernel
from ..runtime.launch import device_arch
from ..runtime.trial import Failure, put_on_trial
from ..runtime.triton_kernel import TritonFunction
from ..weights.encoding import round_up
from .fp8_input import quantize_fp8
from .spec import FP8_COLUMNS, QuantizedInput


def quantize_input(x: Tensor) -> QuantizedInput:
    """Bfloat16 [tokens, K] in FP8, with a scale for each token: for weights packed with `activations="fp8"`."""
    if x.dim() != 2 or not x.shape[1] or x.dtype != torch.bfloat16:
        raise ValueError(f"x is {x.dtype} {list(x.shape)}; expected torch.bfloat16 [tokens, K]")
    if not x.is_cuda:
        return quantize_fp8(x)
    _try(x.shape[1], x.get_device())
    return _launch(x)


def quantizer_kernel(in_features: int, arch: str) -> Kernel:
    return _function(in_features).kernel(arch)


def empty_fp8(x: Tensor, tokens: int) -> QuantizedInput:
    """Room for so many tokens of the width of `x`."""
    codes = x.new_empty(tokens, round_up(x.shape[1], FP8_COLUMNS), dtype=torch.uint8)
    return QuantizedInput("fp8", codes, x.new_empty(tokens, dtype=torch.float32))


def fp8_blocks(width: int) -> dict[str, int]:
    """How a program of `store_fp8` holds a token. A thread has 16 bytes of each block."""
    warps = 1 if width <= 512 else 4 if width <= 2048 else 8
    return {"warps": warps, "WIDTH": width, "BLOCK": 256 * warps}


def aligned_rows(x: Tensor) -> Tensor:
    """`x`, or a copy, whose rows start on 16 bytes if its width lets them."""
    if x.stride(1) != 1 or x.stride(0) % stride_multiple(x.shape[1]) or x.data_ptr() % 16:
        return torch.empty_like(x, memory_format=torch.contiguous_format).copy_(x)
    return x


def stride_multiple(width: int) -> int:
    """What a Triton signature may promise of the strides of BF16 rows that wide."""
    return 8 if width % 8 == 0 else 1


def _launch(x: Tensor) -> QuantizedInput:
    x, out = aligned_rows(x), empty_fp8(x, len(x))
    _function(x.shape[1]).launch((len(x),), out.codes, out.scales, x, x.stride(0))
    return out


@cache
def _try(width: int, device: int) -> None:
    def check(kernels: list[Kernel]) -> Failure | None:
        x = torch.arange(3.0 * width, dtype=torch.float32, device="cpu").square().sin().view(3, width).bfloat16()
        found, expected = _launch(x.to(f"cuda:{device}")), quantize_fp8(x)
        if torch.equal(found.codes.cpu(), expected.codes) and torch.equal(found.scales.cpu(), expected.scales):
            return None
        return Failure(kernels[0].name, kernels, "its codes or scales are not the reference's")

    put_on_trial([quantizer_kernel(width, device_arch(device))], device, check)


@cache
def _function(width: int) -> TritonFunction:
    signature = f"*u8:16 *fp32 *bf16:16 i64:{stride_multiple(width)}"
    return TritonFunction.of("cutlass_plans.triton_fp8:quantize_input", signature, **fp8_blocks(width))
