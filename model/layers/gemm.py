"""One GEMM of a projection: a packed weight, and the form in which it wants its input."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutlass_plans.gemm import Input, best_input_format, fits_fp4_cores, matmul
from cutlass_plans.weights import Form, PackedWeight, repack

from ..kernels.inputs import InputForm, prepare, prepare_fp8, quantize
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
        input = replace(self.input, fp4=form.encoding.format if fp4 else None, codes=form.block_scaled)
        return Gemm(weight, input, self.shards)

    def takes_fp8(self, tokens: int, deterministic: bool) -> bool:
        return best_input_format(self.weight.form, tokens, deterministic) == "fp8"

    def prepare(
        self, x: Input, deterministic: bool, norm: Norm | None, rows: Tensor | None, routes: Routes | None
    ) -> Input:
        if not isinstance(x, Tensor):  # the experts' dispatch has quantized it
            return x
        experts = routes.experts if routes else None
        if self.takes_fp8(x.shape[0], deterministic):
            assert rows is None  # only a head picks rows, and it takes BF16
            return prepare_fp8(x, norm, self.input, experts)
        if norm is None and rows is None and self.input.is_plain:
            return x
        if self.input.codes:
            return quantize(x, norm, self.input)
        return prepare(x, norm, self.input, rows, experts)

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
