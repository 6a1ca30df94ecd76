"""One launch of a plan, with the form in which its weight wants the input."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_plans.gemm import gemm_kernels, matmul
from cutlass_plans.gemm.stock import block_scaled
from cutlass_plans.gemm.stock.block_scaled_weight import BlockScaledWeight
from cutlass_plans.runtime import Kernel
from cutlass_plans.weights import PackedWeight

from ..kernels.inputs import InputForm, prepare, quantize
from ..kernels.routing import Routes
from ..kernels.rows import Norm

Prepared = Tensor | tuple[Tensor, Tensor]  # BF16 rows, or FP4 codes and their scales


@dataclass(frozen=True)
class Product:
    weight: PackedWeight | BlockScaledWeight
    input: InputForm
    members: tuple[int, ...]  # which of a projection's weights lie side by side in it

    def with_activations(self, fp4: bool, arch: str | None) -> "Product":
        """The same product with FP4 or BF16 inputs, in the layout that is best on `arch` (None for the CPU)."""
        weight = self.weight if isinstance(self.weight, PackedWeight) else self.weight.packed()
        if fp4 != (self.input.fp4 is not None) and self.input.scale is not None:
            assert weight.column_scale is not None
            g = self.input.scale.repeat_interleave(weight.form.rows)  # the epilogue restores the input's scale too
            weight = replace(weight, column_scale=weight.column_scale * g if fp4 else weight.column_scale / g)
        form = replace(self.input, fp4=weight.form.encoding.format if fp4 else None)
        if fp4 and arch and block_scaled.fits(weight.form, arch):
            return Product(BlockScaledWeight.of(weight), form, self.members)
        return Product(weight, form, self.members)

    def kernels(self, arch: str, deterministic: bool) -> list[Kernel]:
        """The binaries among which the token count chooses."""
        listing = block_scaled.kernels if isinstance(self.weight, BlockScaledWeight) else gemm_kernels
        return listing(self.weight.form, arch, deterministic)

    def prepare(self, x: Tensor, norm: Norm | None, rows: Tensor | None, routes: Routes | None) -> Prepared:
        if isinstance(self.weight, BlockScaledWeight):
            return quantize(x, norm, self.input)
        if norm is None and rows is None and self.input.is_plain:
            return x
        return prepare(x, norm, self.input, rows, routes.experts if routes else None)

    def multiply(
        self,
        x: Prepared,
        deterministic: bool,
        routes: Routes | None = None,
        dtype: torch.dtype = torch.bfloat16,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if isinstance(self.weight, BlockScaledWeight):
            codes, scales = x
            y = block_scaled.matmul(codes, scales, self.weight, out=out, residual=residual, deterministic=deterministic)
            return y.to(dtype)
        assert isinstance(x, Tensor)
        offsets, settled = (routes.offsets, routes.settled) if routes else (None, False)
        return matmul(
            x, self.weight, out=out, out_dtype=dtype, residual=residual, offsets=offsets,
            settled=settled, deterministic=deterministic,
        )  # fmt: skip
