"""A fused group without its weights: what is loaded, the binaries and bytes that it needs, and its plans."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import torch

from cutlass_plans.gemm import Card, Spec, best_input_format, candidates, gemm_kernels
from cutlass_plans.runtime import Kernel
from cutlass_plans.weights import Form, Gate

from .architectures.parts import Matrix
from .checkpoint import Scheme
from .kernels.inputs import fp8_input_kernel, input_kernel
from .kernels.nvfp4 import ROUND_TO_NVFP4
from .kernels.rows import activate_kernels
from .layers.building import FusedShard, build_projection, fused_form
from .layers.projection import Projection
from .schemes import Schemes


@dataclass(frozen=True)
class ProjectionSpec:
    """Matrices that share an input. Those of one scheme share a GEMM too, unless their values turn out to differ in
    act-order or in input scale."""

    schemes: Schemes
    matrices: tuple[Matrix, ...]
    gate: Gate | None = None  # joins the outputs of two matrices into one
    norm: bool = False  # the input goes through an RMSNorm first
    top_k: int = 1  # experts that each token goes to

    def load(self, device: torch.device) -> Projection:
        schemes, matrices = self.schemes, self.matrices
        by_expert = [schemes.quantized(matrices, layers) for layers in schemes.read(matrices, device)]
        shards = [
            FusedShard([w for w, _ in layers], [bias for _, bias in layers], scheme.fp4_inputs, scheme.encoding.for_fp8)
            for layers, scheme in zip(zip(*by_expert, strict=True), map(schemes.in_memory, matrices), strict=True)
        ]
        return build_projection(shards, self.gate, matrices[0].experts > 0, schemes.options.deterministic)

    @property
    def forms(self) -> dict[tuple[Matrix, ...], Form]:
        """Of each GEMM's packed weight, by the matrices in it."""
        together: dict[Scheme, tuple[Matrix, ...]] = {}
        for matrix in self.matrices:
            scheme = self.schemes.in_memory(matrix)
            together[scheme] = (*together.get(scheme, ()), matrix)
        return {matrices: self._form(scheme, matrices) for scheme, matrices in together.items()}

    @property
    def nbytes(self) -> int:
        """With the epilogue's float32 bias and column scale, which BF16 lacks, and INT4 unless it is for FP8."""
        total = 0
        for matrices, form in self.forms.items():
            scaled = form.encoding.for_fp8 or form.encoding.format not in ("bf16", "int4")
            vectors = any(matrix.bias for matrix in matrices) + scaled
            total += form.nbytes + 4 * vectors * form.rows * max(form.experts, 1)
        return total

    def plan(self, form: Form, tokens: int) -> str:
        """The kernel that will multiply one of `forms` by so many tokens, on a full-size card."""
        assert self.schemes.arch is not None
        dtype = torch.bfloat16 if self.matrices[0].role == "projection" else torch.float32
        rows, deterministic = tokens * self.top_k, self.schemes.options.deterministic
        input_format = best_input_format(form, rows, deterministic)
        spec = Spec(rows, form, dtype, deterministic=deterministic, input_format=input_format)
        return _best(spec, self.schemes.arch)

    def kernels(self, arch: str) -> Iterator[Kernel]:
        """Every binary that it can launch. From the configs alone, that for any way of storing it that they allow."""
        possible = {matrix: self.schemes.possible(matrix) for matrix in self.matrices}
        schemes = dict.fromkeys(scheme for own in possible.values() for scheme in own)
        for scheme in schemes:
            sharing = [matrix for matrix in self.matrices if scheme in possible[matrix]]
            # Any of them may share a GEMM. Only with FP4 inputs do the binaries depend on which.
            counts = range(1, len(sharing) + 1) if scheme.fp4_inputs else [len(sharing)]
            for matrices in (chosen for count in counts for chosen in combinations(sharing, count)):
                form = self._form(scheme, matrices)
                yield from gemm_kernels(form, arch, self.schemes.options.deterministic)
                yield from self._input_kernels(scheme, form, arch)
        if any(scheme.encoding.format == "nvfp4" for scheme in schemes):  # for `quantize` and `update_weights`
            yield ROUND_TO_NVFP4.kernel(arch)
        if self.gate and (len(schemes) > 1 or any(scheme.act_order or scheme.fp4_inputs for scheme in schemes)):
            yield from activate_kernels(arch)

    def _input_kernels(self, scheme: Scheme, form: Form, arch: str) -> Iterator[Kernel]:
        width, experts = form.in_features, form.experts > 0
        if scheme.encoding.for_fp8:
            for order in {False, scheme.act_order}:
                yield fp8_input_kernel(width, arch, norm=self.norm, order=order, experts=experts)
            if self.schemes.options.deterministic:  # few tokens are quantized too
                return
        fp4 = scheme.encoding.format if scheme.fp4_inputs else None
        is_head = self.matrices[0].role in ("head", "embedding")
        for rows in {False, is_head}:  # the head may be asked for the logits of some tokens alone
            for order in {False, scheme.act_order}:  # an act-order layer may happen to be in order
                if self.norm or rows or order or fp4:
                    yield input_kernel(
                        width, arch, norm=self.norm, rows=rows, order=order, fp4=fp4, experts=experts,
                        codes=form.block_scaled,
                    )  # fmt: skip

    def _form(self, scheme: Scheme, matrices: Sequence[Matrix]) -> Form:
        shapes, experts = [matrix.shape for matrix in matrices], matrices[0].experts
        return fused_form(scheme.encoding, shapes, self.gate, experts, scheme.fp4_inputs, self.schemes.arch)


@cache
def _best(spec: Spec, arch: str) -> str:
    return str(candidates(spec, Card(arch))[0])
