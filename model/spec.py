"""What a decoder is built from: a `ModelSpec` notes what each layer asks for, and a `WeightReader` then gives it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from cutlass_plans.runtime import Kernel
from cutlass_plans.weights import Gate, Weight

from .architectures import parts
from .architectures.parts import Matrix, Vector
from .checkpoint import PLAIN, Checkpoint
from .layers.building import FusedShard, build_projection
from .layers.projection import Projection
from .options import Options
from .projection_spec import ProjectionSpec
from .schemes import Schemes

Listing = Callable[[str], Iterable[Kernel]]  # gives the binaries for a target


class ModelSpec:
    """All that a model needs, known without its weights or a GPU. `loading.resolve` makes one.

    The decoder's builder fills it in, by asking it for each part as it would ask a `WeightReader`. It gets stand-ins.
    """

    device = torch.device("cpu")  # of the stand-ins

    def __init__(self, checkpoint: Checkpoint, options: Options, arch: str | None) -> None:
        self.checkpoint, self.options, self.arch = checkpoint, options, arch
        self.description = checkpoint.description.with_cache(fp8=options.kv_cache_dtype == "fp8")
        self.schemes = Schemes(checkpoint, options, arch)
        self.projections: dict[tuple[Matrix, ...], ProjectionSpec] = {}
        self.tables: list[Matrix] = []
        self.vectors: set[Vector] = set()
        self.cache_layers: set[int] = set()  # whose scales of an FP8 cache are read
        self._listings: list[Listing] = []

    def projection(
        self, matrices: Sequence[Matrix], gate: Gate | None = None, *, norm: bool = False, top_k: int = 1
    ) -> Projection:
        """The fused group of `matrices`; see `ProjectionSpec` for the rest."""
        spec = self.projections[tuple(matrices)] = ProjectionSpec(self.schemes, tuple(matrices), gate, norm, top_k)
        self.needs(spec.kernels)
        return Projection((), tuple(matrix.shape[0] for matrix in matrices), gate)

    def table(self, matrix: Matrix) -> Tensor:
        """An embedding, in BF16."""
        self.tables.append(matrix)
        return torch.empty(0, matrix.shape[1], dtype=torch.bfloat16)

    def head(self, embedding: Tensor) -> Projection:
        """The projection to logits, of a normed input. It may be tied to `embedding`."""
        checkpoint = self.checkpoint
        return self.projection(
            [checkpoint.head if checkpoint.has_headers else parts.head(checkpoint.description)], norm=True
        )

    def vector(self, vector: Vector) -> Tensor:
        """In float32."""
        self.vectors.add(vector)
        return torch.ones(vector.length, dtype=torch.float32)

    def cache_scales(self, layer: int) -> tuple[Tensor | None, ...]:
        """Of a layer's keys and of its values, where the checkpoint has them."""
        self.checkpoint.find_cache_scales(layer)  # checks their headers
        self.cache_layers.add(layer)
        return None, None

    def needs(self, listing: Listing) -> None:
        """Notes the binaries that a layer launches beside those of its projections."""
        self._listings.append(listing)

    @cached_property
    def kernels(self) -> list[Kernel]:
        """Every binary that the model can reach. The CPU has none."""
        arch = self.arch
        return list(dict.fromkeys(kernel for listing in self._listings for kernel in listing(arch))) if arch else []

    @property
    def weight_bytes(self) -> int:
        """Nearly what `Decoder.weight_bytes` will be."""
        tied = self.checkpoint.description.tied_embeddings
        own = (
            spec
            for (first, *_), spec in self.projections.items()
            if not (tied and first.role in ("head", "embedding") and self.schemes.in_memory(first) == PLAIN)
        )
        tables = sum(2 * matrix.shape[0] * matrix.shape[1] for matrix in self.tables)
        return sum(spec.nbytes for spec in own) + tables + sum(4 * vector.length for vector in self.vectors)

    @property
    def formats(self) -> str:
        """Those of the layers' projections, from the commonest on, such as "nvfp4+bf16"."""
        sizes: Counter[str] = Counter()
        for matrix in (matrix for group in self.projections for matrix in group if matrix.role == "projection"):
            format = self.schemes.in_memory(matrix).encoding.format
            sizes[format] += max(matrix.experts, 1) * matrix.shape[0] * matrix.shape[1]
        return "+".join(name for name, _ in sizes.most_common())


class WeightReader:
    """Reads, checks and packs on the device what a `ModelSpec` has noted, one fused group at a time."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.checkpoint, self.options, self.device, self.formats = spec.checkpoint, spec.options, device, spec.formats
        self.description, self._spec = spec.description, spec
        self._cache_scales = {layer: spec.checkpoint.read_cache_scales(layer) for layer in spec.cache_layers}
        self._bytes: dict[int, int] = {}  # by address, so that a tied matrix counts once

    def projection(
        self, matrices: Sequence[Matrix], gate: Gate | None = None, *, norm: bool = False, top_k: int = 1
    ) -> Projection:
        return self._counted(self._spec.projections[tuple(matrices)].load(self.device))

    def table(self, matrix: Matrix) -> Tensor:
        weight, _ = self.checkpoint.read_matrix(matrix, self.device)
        table = weight.codes if weight.format == "bf16" else weight.dequantize().bfloat16()
        self._bytes[table.data_ptr()] = table.nbytes
        return table

    def head(self, embedding: Tensor) -> Projection:
        checkpoint, weight = self.checkpoint, Weight.dense(embedding)
        if checkpoint.head != checkpoint.embedding:
            stored, _ = checkpoint.read_matrix(checkpoint.head, self.device)
            # Like transformers, believe two stored matrices that differ rather than a config that ties them.
            tied = checkpoint.description.tied_embeddings and stored.format == "bf16" and _same(stored.codes, embedding)
            weight = weight if tied else stored
        return self._counted(build_projection([FusedShard([weight], [None])], deterministic=self.options.deterministic))

    def vector(self, vector: Vector) -> Tensor:
        return self.checkpoint.read_vector(vector, self.device)

    def cache_scales(self, layer: int) -> tuple[Tensor | None, ...]:
        return self._cache_scales[layer]

    def needs(self, listing: Listing) -> None:
        """The spec has noted them."""

    @property
    def weight_bytes(self) -> int:
        return sum(self._bytes.values()) + sum(4 * vector.length for vector in self._spec.vectors)

    def _counted(self, projection: Projection) -> Projection:
        self._bytes |= {tensor.data_ptr(): tensor.nbytes for tensor in projection.tensors if tensor is not None}
        return projection


Source = ModelSpec | WeightReader


def _same(first: Tensor, second: Tensor) -> bool:
    """In pieces: on a GPU, comparing makes a mask as large as its operands."""
    return all(map(torch.equal, first.split(4096), second.split(4096)))
