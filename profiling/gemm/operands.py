"""Random operands, and the check that comes before any timing."""

from dataclasses import replace

import torch
from torch import Tensor

from cutlass_plans.weights import Encoding, PackedWeight, Weight, quantize
from mirgemm.profiling.errors import WrongResult
from mirgemm.profiling.timing import copies_to_miss_l2
from mirgemm.profiling.workloads import Shape

BF16_TOLERANCE = 1e-2


def random_matrix(shape: Shape, device: torch.device) -> Tensor:
    return torch.randn(shape.n, shape.k, device=device, dtype=torch.bfloat16).mul_(0.02)


def random_input(tokens: int, k: int, device: torch.device) -> Tensor:
    return torch.randn(tokens, k, device=device, dtype=torch.bfloat16)


def weight_in(format: str, dense: Tensor) -> Weight:
    if format == "bf16":
        return Weight.dense(dense)
    if format == "fp8":
        row_scale = dense.abs().amax(1).float() / torch.finfo(torch.float8_e4m3fn).max
        return Weight("fp8", (dense / row_scale[:, None]).to(torch.float8_e4m3fn), row_scale=row_scale)
    weight = quantize(dense, format.removesuffix("-sym"), search=False)
    if format != "int4":
        return weight
    groups = len(dense), dense.shape[1] // weight.group_size
    return replace(weight, zeros=torch.randint(7, 10, groups, device=dense.device, dtype=torch.uint8))


def cold_copies(packed: PackedWeight) -> list[PackedWeight]:
    """Enough copies that calls which take them in turn never find one in L2."""
    return [
        replace(packed, codes=packed.codes.clone(), scales=None if packed.scales is None else packed.scales.clone())
        for _ in range(copies_to_miss_l2(packed.nbytes, packed.device))
    ]


def encoding_of(format: str, shape: Shape) -> Encoding:
    try:
        return weight_in(format, torch.ones(1, shape.k)).encoding
    except ValueError as error:
        raise ValueError(f"{shape}: {error}") from None


def check(result: Tensor, exact: Tensor, tolerance: float = BF16_TOLERANCE) -> None:
    error = float(torch.dist(result.float(), exact) / exact.norm())
    if not error <= tolerance:  # NaN too
        raise WrongResult(f"the relative error is {error:.3g}; expected at most {tolerance}")
