"""`quantize(weight, "nvfp4")` in one pass over the weight, where PyTorch makes some ninety."""

import torch
from torch import Tensor

from cutlass_plans.runtime import TritonFunction
from cutlass_plans.weights import E4M3_STEPS, FP4_GROUP, Weight, ceil_div, nvfp4_tensor_scale, quantize
from mirgemm.model.kernels.comparison import sample, try_kernels
from mirgemm.model.kernels.dispatch import arch_of, with_reference

_BLOCKS = 128
ROUND_TO_NVFP4 = TritonFunction.of(
    "mirgemm.model.kernels.triton.nvfp4:round_blocks",
    "*u8:16 *u8:16 *bf16:16 i64 fp32",
    FIRST=min(E4M3_STEPS),
    LAST=max(E4M3_STEPS),
    BLOCKS=_BLOCKS,
)


def quantize_nvfp4(weight: Tensor) -> Weight:
    """For finite BF16 [N, K]."""
    if weight.is_cuda:
        try_kernels([ROUND_TO_NVFP4.kernel(arch_of(weight))], weight.device, lambda: exercise_nvfp4(weight.device))
    codes, scales, tensor_scale = round_to_nvfp4(weight)
    return Weight("nvfp4", codes, scales.view(torch.float8_e4m3fn), row_scale=tensor_scale)


def exercise_nvfp4(device: torch.device) -> None:
    round_to_nvfp4(sample(8, 512, device))


def _reference(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    quantized = quantize(weight, "nvfp4")
    assert quantized.scales is not None and quantized.row_scale is not None
    return quantized.codes, quantized.scales.view(torch.uint8), quantized.row_scale


@with_reference(_reference)
def round_to_nvfp4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and the tensor scale. Of two scales with the same error, the reference may take the other."""
    if not weight.is_contiguous() or weight.data_ptr() % 16:
        weight = weight.clone(memory_format=torch.contiguous_format)
    (n, k), tensor_scale = weight.shape, nvfp4_tensor_scale(float(torch.stack(torch.aminmax(weight)).abs().max()))
    codes = weight.new_empty(n, k // 2, dtype=torch.uint8)
    scales = codes.new_empty(n, k // FP4_GROUP["nvfp4"])
    count = scales.numel()
    ROUND_TO_NVFP4.launch((ceil_div(count, _BLOCKS),), codes, scales, weight, count, 1 / tensor_scale, dependent=False)
    return codes, scales, weight.new_full((1,), tensor_scale, dtype=torch.float32)
