"""How a checkpoint is to be run, and what that makes of each of its matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from cutlass_plans.weights import FORMATS, FP4_GROUP, Encoding, Weight, largest_group, parse_format, quantize

from .architectures.parts import Matrix
from .checkpoint import PLAIN, Checkpoint, Storage
from .choices import ACTIVATIONS, checked_choice, has_fp4_cores
from .errors import ActivationsError
from .layers.building import Outline


@dataclass(frozen=True)
class Options:
    """The arguments of `LLM` with these names."""

    quantize: str | None = None
    activations: str = "auto"
    deterministic: bool = False

    def __post_init__(self) -> None:
        if self.quantize is not None:
            object.__setattr__(self, "quantize", checked_choice("quantize", self.quantize, FORMATS))
        object.__setattr__(self, "activations", checked_choice("activations", self.activations, ACTIVATIONS))
        if self.deterministic not in (True, False):
            raise ValueError(f"deterministic is {self.deterministic!r}; expected True or False")


class Treatment:
    """Options applied to a checkpoint, on a target (None for the CPU). Making one refuses what cannot be done."""

    def __init__(self, checkpoint: Checkpoint, options: Options, arch: str | None) -> None:
        self.checkpoint, self.options, self._arch = checkpoint, options, arch
        projections = [matrix for product in checkpoint.products for matrix in product if matrix.role == "projection"]
        self.group = 0  # one for the whole model, so that its layers share their binaries
        if options.quantize:
            if found := {s.encoding.format for m in projections for s in checkpoint.storages(m)} - {"bf16"}:
                raise ValueError(
                    f"quantize is {options.quantize!r}, but {checkpoint.name} is already in "
                    f"{' and '.join(sorted(found))}; expected a BF16 checkpoint"
                )
            try:
                self.group = largest_group(options.quantize, (matrix.shape[1] for matrix in projections))
            except ValueError as error:
                raise ValueError(f"The layers of {checkpoint.name} cannot be quantized: {error}") from None
        if options.activations == "fp4":
            self._check_fp4(projections)

    def storages(self, matrix: Matrix) -> list[Storage]:
        """As it will be in memory: for each expert, or one."""
        return [self._converted(matrix, storage) for storage in self.checkpoint.storages(matrix)]

    def outlines(self, product: Sequence[Matrix]) -> list[Outline]:
        """All that its members may turn out to have."""
        found = ((m, self._converted(m, storage)) for m in product for storage in self.checkpoint.possible(m))
        return list(dict.fromkeys(Outline(s.encoding, s.act_order, self._fp4_inputs(m, s)) for m, s in found))

    def takes_fp4(self, matrix: Matrix) -> bool:
        """Whether its input is quantized."""
        return all(self._fp4_inputs(matrix, storage) for storage in self.storages(matrix))

    def _fp4_inputs(self, matrix: Matrix, storage: Storage) -> bool:
        """Grouped plans multiply in BF16 on every target, so experts gain nothing that "auto" could want."""
        if matrix.role != "projection" or storage.encoding.format not in FP4_GROUP:
            return False
        automatic = storage.fp4_inputs and has_fp4_cores(self._arch) and not matrix.experts
        return self.options.activations == "fp4" or (self.options.activations == "auto" and automatic)

    def quantized(self, matrix: Matrix, weights: Sequence[Weight], search: bool = True) -> Sequence[Weight]:
        """The weights of one product, if they are to be. They share a tensor scale, which other engines count on."""
        if not self.options.quantize or matrix.role != "projection":
            return weights
        dense = torch.cat([weight.codes for weight in weights]) if len(weights) > 1 else weights[0].codes
        whole = quantize(dense, self.options.quantize, group_size=self.group, search=search)
        ends = list(accumulate(weight.shape[0] for weight in weights))
        return [whole.rows(slice(first, end)) for first, end in zip([0, *ends], ends, strict=False)]

    def _converted(self, matrix: Matrix, storage: Storage) -> Storage:
        if matrix.role == "embedding":
            return PLAIN
        if not self.options.quantize or matrix.role != "projection":
            return storage
        format = parse_format(self.options.quantize)
        return Storage(Encoding.int4(self.group, matrix.shape[1]) if format == "int4" else Encoding(format))

    def _check_fp4(self, projections: Sequence[Matrix]) -> None:
        fp4 = [
            (one.name, storage)
            for matrix in projections
            for one, storage in zip(matrix.each_expert(), self.storages(matrix), strict=True)
            if storage.encoding.format in FP4_GROUP
        ]
        if not fp4:
            raise ActivationsError(f'activations is "fp4", but {self.checkpoint.name} has no NVFP4 or MXFP4 weights')
        for name, storage in fp4:
            if storage.encoding.format == "nvfp4" and not storage.fp4_inputs:
                raise self.no_input_scale(name, "is not stored")

    def no_input_scale(self, name: str, fault: str) -> ActivationsError:
        return ActivationsError(
            f"FP4 activations need a calibrated input scale, but {name}.{self.checkpoint.reader.input_scale_name} "
            f'{fault}. Use activations="bf16".'
        )
