"""Bundles for those who use plans without a model."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from ..runtime.kernel import Kernel
from ..runtime.store import write_bundle
from ..runtime.targets import parse_arch
from ..weights.encoding import ENCODINGS, Gate
from ..weights.packing import Form
from .multiply import gemm_kernels

_BY_NAME = {encoding.name: encoding for encoding in ENCODINGS}


@dataclass(frozen=True)
class Shape:
    """A weight of N x K.

    `format` is bf16, fp8, fp8_block, nvfp4, mxfp4 or int4. For INT4 groups other than symmetric ones of 128 it is
    `weight.encoding.name`: int4g64, int4g128z (whole zero points), int4g32f (fractional ones) and so on.
    """

    out_features: int
    in_features: int
    format: str = "bf16"
    gated: bool = False
    experts: int = 0

    def __post_init__(self) -> None:
        if self.format != "int4" and self.format not in _BY_NAME:
            raise ValueError(f"format is {self.format!r}; expected one of int4, {', '.join(_BY_NAME)}")
        if min(self.out_features, self.in_features) < 1 or self.experts < 0:
            raise ValueError(f"the shape is {self}; expected positive sizes")

    @property
    def form(self) -> Form:
        encoding = _BY_NAME["int4g128" if self.format == "int4" else self.format]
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
    kernels: list[Kernel] = [
        kernel for shape in shapes for name in archs for kernel in gemm_kernels(shape.form, name, deterministic)
    ]
    return [kernel.name for kernel in write_bundle(kernels, out, jobs)]
