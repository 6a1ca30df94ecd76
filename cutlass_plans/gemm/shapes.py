"""Bundles for those who use plans without a model."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..runtime.kernel import Kernel
from ..runtime.store import write_bundle
from ..runtime.targets import TARGETS, parse_arch
from ..weights.encoding import ENCODINGS, Gate
from ..weights.packing import Form
from .multiply import gemm_kernels
from .quantizer import quantizer_kernel

_BY_NAME = {encoding.name: encoding for encoding in ENCODINGS}


@dataclass(frozen=True)
class Shape:
    """A weight of N x K.

    `format` is bf16, fp8, fp8_block, nvfp4, mxfp4 or int4. For INT4 groups other than symmetric ones of 128 it is
    `weight.encoding.name`: int4g64, int4g128z (whole zero points), int4g32f (fractional ones) and so on.
    `activations` is that of `pack`.
    """

    out_features: int
    in_features: int
    format: str = "bf16"
    gated: bool = False
    experts: int = 0
    activations: str = "bf16"

    def __post_init__(self) -> None:
        if self.format != "int4" and self.format not in _BY_NAME:
            raise ValueError(f"format is {self.format!r}; expected one of int4, {', '.join(_BY_NAME)}")
        if min(self.out_features, self.in_features) < 1 or self.experts < 0:
            raise ValueError(f"the shape is {self}; expected positive sizes")
        if self.activations != "bf16" and (self.activations != "fp8" or self.format == "bf16"):
            raise ValueError(f"activations is {self.activations!r}; expected bf16, or fp8 with a quantized format")

    @property
    def form(self) -> Form:
        encoding = _BY_NAME["int4g128" if self.format == "int4" else self.format]._replace(
            for_fp8=self.activations == "fp8"
        )
        return Form(encoding, self.in_features, self.out_features, Gate.SILU if self.gated else None, self.experts)


def precompile(
    shapes: Iterable[Shape],
    arch: str | Iterable[str],
    out: str | os.PathLike[str],
    *,
    deterministic: bool = False,
    jobs: int | None = None,
) -> list[str]:
    """Adds to the bundle `out` all that `matmul` can reach for these weights, and returns the added kernels' names."""
    archs = [parse_arch(name) for name in ([arch] if isinstance(arch, str) else arch)]
    kernels = [kernel for shape in shapes for name in archs for kernel in _kernels(shape, name, deterministic)]
    return [kernel.name for kernel in write_bundle(kernels, out, jobs)]


def _kernels(shape: Shape, arch: str, deterministic: bool) -> Iterator[Kernel]:
    if shape.activations == "fp8":
        if not TARGETS[arch].has_wgmma:
            raise ValueError(f'activations is "fp8", which needs Hopper, but the target is {arch}')
        yield quantizer_kernel(shape.in_features, arch)
    yield from gemm_kernels(shape.form, arch, deterministic)
