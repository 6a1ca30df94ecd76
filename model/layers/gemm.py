"""One GEMM of a projection: a packed weight, and the form in which it wants its input."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_plans.gemm import Input, fits_fp4_cores, matmul
from cutlass_plans.weights import Form, PackedWeight, repack

from ..kernels.inputs import InputForm, prepare, quantize
from ..kernels.routing import Routes
from ..kernels.rows import Norm


def with_best_layout(form: Form, fp4_inputs: bool, arch: str | None) -> Form:
    """The form in which to pack a weight for `arch` (None for the CPU)."""
    return form._replace(block_scaled=fp4_inputs and arch is not None and fits_fp4_cores(form, arch))


@dataclass(frozen=True)
class Gemm:
    weight: PackedWeight
    input: InputForm
    shards: tuple[int, ...]  # which of a projection's weights lie side by side in it

    def with_activations(self, fp4: bool, arch: str | None) -> "Gemm":
        """The same GEMM with FP4 or BF16 inputs, in the layout that is best on `arch`."""
        form = with_best_layout(self.weight.form, fp4, arch)
        weight = repack(self.weight, form.block_scaled)
        if fp4 != (self.input.fp4 is not None) and self.input.scale is not None:
            assert weight.column_scale is not None
            g = self.input.scale.repeat_interleave(form.rows)  # the epilogue restores the input's scale too
            weight = replace(weight, column_scale=weight.column_scale * g if fp4 else weight.column_scale / g)
        input = replace(self.input, fp4=form.encoding.format if fp4 else None, codes=form.input_format != "bf16")
        return Gemm(weight, input, self.shards)

    def prepare(self, x: Tensor, norm: Norm | None, rows: Tensor | None, routes: Routes | None) -> Input:
        if norm is None and rows is None and self.input.is_plain:
            return x
        if self.input.codes:
            return quantize(x, norm, self.input)
        return prepare(x, norm, self.input, rows, routes.experts if routes else None)

    def multiply(
        self,
        x: Input,
        deterministic: bool,
        routes: Routes | None = None,
        dtype: torch.dtype = torch.bfloat16,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        offsets, settled = (routes.offsets, routes.settled) if routes else (None, False)
        return matmul(
            x, self.weight, out=out, out_dtype=dtype, residual=residual, offsets=offsets,
            settled=settled, deterministic=deterministic,
        )  # fmt: skip
