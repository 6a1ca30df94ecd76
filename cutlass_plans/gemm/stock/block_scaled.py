"""FP4 x FP4 products on Blackwell, by CUTLASS's block-scaled kernels. Compiled and inspected, but never run."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.kernel import Kernel
from ...runtime.launch import device_arch
from ...runtime.triton_kernel import TritonFunction
from ...weights.encoding import Gate, ceil_div, round_up
from ...weights.packing import GATE_ROWS, Form
from ...weights.weight import FP4_GROUP
from ..reference import reference_matmul
from .block_scaled_weight import BlockScaledWeight, read_operand
from .kernel import StockKernel
from .library import Problem, load_library
from .scale_layout import swizzled_bytes

__all__ = ["BlockScaledWeight", "fits", "kernels", "matmul"]


class _Family(NamedTuple):
    tiles: tuple[tuple[tuple[int, int, int], int], ...]  # each with its cluster; the first serves `deterministic`
    products_per_clock: int  # of one multiprocessor, from NVIDIA's dense FP4 rates


_FAMILIES = {
    "sm_100a": _Family((((128, 128, 256), 1), ((128, 64, 256), 1), ((128, 128, 256), 2)), 16384),
    "sm_120a": _Family((((128, 128, 256), 1), ((128, 128, 128), 1)), 2048),
}
_ELEMENTS_PER_CLOCK = 114  # that one multiprocessor gets from L2: 64 bytes, at 4.5 bits each

_GATE_BLOCK = 1024
_GATE = TritonFunction.of(
    "cutlass_plans.gemm.stock.triton_gate:gate",
    "*bf16:16 *bf16:16 i64:8 i32:8 fp32 fp32 fp32 fp32",
    RUN=GATE_ROWS,
    BLOCK=_GATE_BLOCK,
)


def fits(form: Form, arch: str) -> bool:
    """TMA needs rows of whole 16 bytes, in the operands and in the result."""
    aligned = form.in_features % 32 == 0 and form.out_features % 8 == 0
    return arch in _FAMILIES and form.encoding.format in FP4_GROUP and not form.experts and aligned


def kernels(form: Form, arch: str, deterministic: bool = False) -> list[Kernel]:
    """Every binary that `matmul` can reach, at any token count."""
    return [*products(form.encoding.format, arch, deterministic), *([_GATE.kernel(arch)] if form.gate else [])]


def products(format: str, arch: str, deterministic: bool = False) -> list[StockKernel]:
    tiles = _FAMILIES[arch].tiles
    return [StockKernel(format, arch, tile, cluster) for tile, cluster in (tiles[:1] if deterministic else tiles)]


@lru_cache(maxsize=4096)
def select(tokens: int, form: Form, arch: str, multiprocessors: int, deterministic: bool = False) -> StockKernel:
    """The tile whose waves of blocks take the fewest clocks to load and multiply."""

    def clocks(kernel: StockKernel) -> float:
        rows, columns, _ = kernel.tile
        blocks = round_up(ceil_div(tokens, rows), kernel.cluster) * ceil_div(form.rows, columns)
        loading = (rows + columns / kernel.cluster) / _ELEMENTS_PER_CLOCK
        return ceil_div(blocks, multiprocessors) * (loading + rows * columns / _FAMILIES[arch].products_per_clock)

    return min(products(form.encoding.format, arch, deterministic), key=clocks)


def matmul(
    codes: Tensor,
    scales: Tensor,
    weight: BlockScaledWeight,
    *,
    out: Tensor | None = None,
    residual: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """`gate(x W^T * column_scale + bias)` in BF16, into `out` or added to `residual` in place.

    x is uint8 `codes` [tokens, K / 2] with its `scales` in the layout of `scale_layout.py`.
    """
    form, tokens = weight.form, len(codes)
    if residual is not None and (out is not None or form.gate):
        raise ValueError("residual is given with out or a gated weight; expected it alone")
    if out is None:
        out = codes.new_empty(tokens, form.out_features, dtype=torch.bfloat16) if residual is None else residual
    scale_bytes = swizzled_bytes(tokens, form.in_features // FP4_GROUP[form.encoding.format])
    for name, tensor, dtype, shape in (
        ("codes", codes, torch.uint8, (tokens, form.in_features // 2)),
        ("scales", scales, torch.uint8, (scale_bytes,)),
        ("the result", out, torch.bfloat16, (tokens, form.out_features)),
    ):
        if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, weight.codes.device):
            found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            raise ValueError(f"{name}: found {found}; expected {dtype} {list(shape)} on {weight.codes.device}")
    if not tokens:
        return out
    if not codes.is_cuda:
        return out.copy_(reference(codes, scales, weight, residual, deterministic))
    kernel = select(tokens, form, *_card(codes.get_device()), deterministic)
    launch(kernel, codes, scales, weight, out, accumulate=residual is not None)
    return out


def reference(
    codes: Tensor,
    scales: Tensor,
    weight: BlockScaledWeight,
    residual: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """What `matmul` computes. A code times its scale is exact in BF16."""
    x = read_operand(weight.form, codes, scales).dequantize().bfloat16()
    return reference_matmul(x, weight.packed(), residual=residual, deterministic=deterministic)


def problem(codes: Tensor, scales: Tensor, weight: BlockScaledWeight, out: Tensor, accumulate: bool = False) -> Problem:
    epilogue = {"column_scale": weight.column_scale, "bias": weight.bias}
    in_features = weight.form.in_features
    return Problem.of(
        codes, weight.codes, out, in_features, accumulate, x_scales=scales, weight_scales=weight.scales, **epilogue
    )


def launch(
    kernel: StockKernel, codes: Tensor, scales: Tensor, weight: BlockScaledWeight, out: Tensor, accumulate: bool = False
) -> None:
    gate = weight.form.gate
    product = out.new_empty(len(out), weight.form.rows) if gate else out
    load_library(kernel).launch(problem(codes, scales, weight, product, accumulate), out.get_device())
    if gate:
        launch_gate(gate, product, out)


def launch_gate(gate: Gate, pairs: Tensor, out: Tensor) -> None:
    tokens, width = out.shape
    _GATE.launch((tokens, ceil_div(width, _GATE_BLOCK)), out, pairs, out.stride(0), width, *gate)


@cache
def _card(device: int) -> tuple[str, int]:
    return device_arch(device), torch.cuda.get_device_properties(device).multi_processor_count
