"""One of our GEMM kernels, as a value that the cache and bundles can hold. Shapes and epilogues share it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..runtime import nvcc
from ..runtime.kernel import Binary, source_digest
from ..weights.encoding import Encoding
from .tiles import Tile

CSRC = Path(__file__).with_name("csrc")


@dataclass(frozen=True)
class GemmKernel:
    encoding: Encoding
    tile: Tile
    arch: str

    @property
    def name(self) -> str:
        return f"gemm_{self.encoding.name}_{self.tile.name}"

    @property
    def stages(self) -> int:
        return self.tile.stages(self.encoding, self.arch)

    @property
    def shared_bytes(self) -> int:
        return self.tile.shared_bytes(self.encoding, self.stages)

    @property
    def interface(self) -> str:
        return source_digest(CSRC, nvcc.COMMON_HEADERS, CSRC.with_name("emitter.py"))

    def source(self) -> str:
        from .emitter import MixedInputGemmOperation, emit  # a bundle must not need CUTLASS

        return emit(MixedInputGemmOperation(self.name, self.encoding, self.tile, self.arch))

    def ingredients(self) -> Mapping[str, str]:
        return nvcc.ingredients(self.source(), self.arch, CSRC)

    def build(self) -> Binary:
        return nvcc.compile_cubin(self.source(), self.arch, self.name, self.tile.threads, self.shared_bytes, CSRC)
