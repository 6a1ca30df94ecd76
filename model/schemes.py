"""The quantization scheme that each matrix has in memory: its checkpoint's, as the options change it."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from cutlass_plans.runtime import ARCHS
from cutlass_plans.weights import FP4_GROUP, Encoding, Weight, largest_group, quantize

from .architectures.parts import HEAD, Matrix
from .checkpoint import PLAIN, Checkpoint, Linear, Scheme
from .checkpoint.patterns import matches_layer
from .choices import check_fp8_target, has_fp4_cores
from .errors import ActivationsError
from .kernels.nvfp4 import quantize_nvfp4
from .layers.building import has_input_scale
from .options import Options


class Schemes:
    """Options applied to a checkpoint, on a target (None for the CPU). Making one refuses what cannot be done."""

    def __init__(self, checkpoint: Checkpoint, options: Options, arch: str | None) -> None:
        self.checkpoint, self.options, self.arch = checkpoint, options, arch
        projections = [matrix for group in checkpoint.fused_groups for matrix in group if matrix.role == "projection"]
        offered = [matrix for matrix in projections if matrix.name == HEAD or not options.head_only]
        self._ignored = set(projections) - {matrix for matrix in offered if not _is_ignored(matrix, options.ignore)}
        self.group_size = 0  # for `quantize`: one for the whole model, so that its layers share their binaries
        if options.quantize:
            if found := {s.encoding.format for m in offered for s in checkpoint.schemes(m)} - {"bf16"}:
                raise ValueError(
                    f"quantize is {options.quantize!r}, but {checkpoint.name} is already in "
                    f"{' and '.join(sorted(found))}; expected a BF16 checkpoint"
                )
            try:
                self.group_size = largest_group(
                    options.quantize, (m.shape[1] for m in projections if self.quantizes(m))
                )
            except ValueError as error:
                raise ValueError(f"The layers of {checkpoint.name} cannot be quantized: {error}") from None
        if options.activations == "fp4":
            self._check_fp4(projections)
        elif options.activations == "fp8":
            self._check_fp8(projections)

    def stored(self, matrix: Matrix) -> list[Scheme]:
        """The distinct schemes of its experts, or its own, as they are stored or as `quantize` makes them."""
        return [self._converted(matrix, scheme) for scheme in dict.fromkeys(self.checkpoint.schemes(matrix))]

    def in_memory(self, matrix: Matrix) -> Scheme:
        """Here `fp4_inputs` and `for_fp8` say how the input will be. A grouped GEMM has one encoding, or else BF16."""
        first, *others = schemes = [self._with_inputs(matrix, scheme) for scheme in self.stored(matrix)]
        if any(other.encoding != first.encoding for other in others):
            return PLAIN
        return Scheme(first.encoding, any(s.act_order for s in schemes), all(s.fp4_inputs for s in schemes))

    def possible(self, matrix: Matrix) -> list[Scheme]:
        """Every scheme that `in_memory` may turn out to be, once the tensors are at hand."""
        found = [self._with_inputs(matrix, self._converted(matrix, s)) for s in self.checkpoint.possible(matrix)]
        tied = matrix.role == "head" and self.checkpoint.description.tied_embeddings
        return list(dict.fromkeys([*found, self.in_memory(matrix), *[PLAIN] * tied]))

    def quantizes(self, matrix: Matrix) -> bool:
        return self.options.quantize is not None and matrix.role == "projection" and matrix not in self._ignored

    def read(self, group: Sequence[Matrix], device: torch.device) -> Iterator[list[Linear]]:
        """As `Checkpoint.read`, but refuses an input scale that is needed and of no use."""
        fp4 = [self.in_memory(matrix).fp4_inputs for matrix in group]
        for expert, layers in enumerate(self.checkpoint.read(group, device)):
            for matrix, (weight, _), fp4_inputs in zip(group, layers, fp4, strict=True):
                if fp4_inputs and weight.format == "nvfp4" and not has_input_scale(weight):
                    raise self._no_input_scale(matrix.each_expert()[expert], "is zero or not finite")
            yield layers

    def quantized(self, group: Sequence[Matrix], layers: Sequence[Linear], search: bool = True) -> list[Linear]:
        """Those of the group that are to be quantized share a tensor scale, which other engines count on."""
        layers, chosen = list(layers), [index for index, matrix in enumerate(group) if self.quantizes(matrix)]
        if self.options.quantize and chosen:
            dense = [layers[index][0].codes for index in chosen]
            weights = quantize_together(dense, self.options.quantize, self.group_size, search)
            for index, weight in zip(chosen, weights, strict=True):
                layers[index] = weight, layers[index][1]
        return layers

    def _converted(self, matrix: Matrix, scheme: Scheme) -> Scheme:
        if matrix.role == "embedding":
            return PLAIN
        if not (format := self.options.quantize) or not self.quantizes(matrix):
            return scheme
        return Scheme(Encoding.int4(self.group_size, matrix.shape[1]) if format == "int4" else Encoding(format))

    def _with_inputs(self, matrix: Matrix, scheme: Scheme) -> Scheme:
        """Grouped plans multiply in BF16 on every target, so experts gain nothing that "auto" could want."""
        automatic = scheme.fp4_inputs and has_fp4_cores(self.arch) and not matrix.experts
        wanted = self.options.activations == "fp4" or (self.options.activations == "auto" and automatic)
        possible = matrix.role == "projection" and scheme.encoding.format in FP4_GROUP
        fp8 = self.options.activations == "fp8" and matrix.role == "projection" and scheme.encoding.format != "bf16"
        return scheme._replace(encoding=scheme.encoding._replace(for_fp8=fp8), fp4_inputs=wanted and possible)

    def _check_fp8(self, projections: Sequence[Matrix]) -> None:
        check_fp8_target(self.arch)
        if not any(self.in_memory(matrix).encoding.for_fp8 for matrix in projections):
            raise ActivationsError(
                f'activations is "fp8", but {self.checkpoint.name} has only BF16 weights. Add quantize="fp8".'
            )

    def _check_fp4(self, projections: Sequence[Matrix]) -> None:
        if not any(scheme.encoding.format in FP4_GROUP for matrix in projections for scheme in self.stored(matrix)):
            raise ActivationsError(f'activations is "fp4", but {self.checkpoint.name} has no NVFP4 or MXFP4 weights')
        for matrix in projections:
            for expert, stored in enumerate(self.checkpoint.schemes(matrix)):
                if self._converted(matrix, stored) == Scheme(Encoding("nvfp4"), fp4_inputs=False):
                    raise self._no_input_scale(matrix.each_expert()[expert], "is not stored")

    def _no_input_scale(self, matrix: Matrix, fault: str) -> ActivationsError:
        scale = f"{matrix.name}.{self.checkpoint.reader.input_scale_name}"
        return ActivationsError(
            f'FP4 activations need a calibrated input scale, but {scale} {fault}. Use activations="bf16".'
        )


def quantize_together(dense: Sequence[Tensor], format: str, group_size: int, search: bool = True) -> list[Weight]:
    """BF16 matrices of one K, with one tensor scale. `mirgemm quantize` may be on a GPU that has no kernels of ours."""
    joined = torch.cat(list(dense)) if len(dense) > 1 else dense[0]
    if format == "nvfp4" and search and joined.is_cuda and torch.cuda.get_device_capability(joined.device) in ARCHS:
        whole = quantize_nvfp4(joined)
    else:
        whole = quantize(joined, format, group_size=group_size, search=search)
    return [whole.rows(slice(*ends)) for ends in pairwise(accumulate(map(len, dense), initial=0))]


def _is_ignored(matrix: Matrix, patterns: Sequence[str]) -> bool:
    found = {matches_layer(patterns, one.name) for one in matrix.each_expert()} if patterns else {False}
    if len(found) > 1:
        raise ValueError(f"ignore matches only some of {matrix.name}; a layer's experts must all have one format")
    return found.pop()
