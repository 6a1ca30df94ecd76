"""NVFP4, under the names that a quantizer gives its codes, its tensor scale and its input scale."""

import torch

from cutlass_plans.weights import Encoding, Weight

from .reader import Scheme, check_groups
from .tensors import FLOATS, SCALAR, Module


def nvfp4_scheme(module: Module, codes: str, tensor_scale: str, input_scale: str) -> Scheme:
    n, k = module.shape
    module.expect(codes, [torch.uint8], (n, k // 2))
    module.expect("weight_scale", [torch.float8_e4m3fn], (n, check_groups(module, codes, 16)))
    module.expect(tensor_scale, FLOATS, *SCALAR)
    return Scheme(Encoding("nvfp4"), fp4_inputs=module.optional(input_scale, FLOATS, *SCALAR))


def nvfp4_weight(
    module: Module, codes: str, tensor_scale: str, input_scale: str, device: torch.device, divisors: bool
) -> Weight:
    """With `divisors`, the two scales are stored as their reciprocals."""

    def factor(key: str) -> float:
        value = module.tensors.read_unchecked(module.path(key), torch.device("cpu")).float()
        return (1 / value if divisors else value).item()

    values, scale = module.read(codes, device), factor(tensor_scale)
    module.tensors.check_tensor_scale(module.path(tensor_scale), scale, values)
    return Weight(
        "nvfp4",
        values,
        module.read("weight_scale", device),
        row_scale=torch.full([1], scale, dtype=torch.float32, device=device),
        # Calibration may never have reached the layer. That matters only to FP4 activations, which check.
        input_scale=factor(input_scale) if input_scale in module else None,
    )
