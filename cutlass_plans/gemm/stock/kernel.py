"""A stock kernel as a value that the cache and bundles can hold."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...runtime import nvcc
from ...runtime.kernel import Binary, source_digest

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class StockKernel:
    format: str  # of both operands: "bf16", "nvfp4" or "mxfp4"
    arch: str
    tile: tuple[int, int, int]  # tokens, out features, in features of one block
    cluster: int = 1  # blocks along the tokens, which share their loads of the weight

    @property
    def name(self) -> str:
        return f"cutlass_{self.format}_{'x'.join(map(str, self.tile))}_cluster{self.cluster}"

    @property
    def interface(self) -> str:
        # A shared library holds host code as well.
        digest = source_digest(_HERE, nvcc.COMMON_HEADERS, _HERE / "emit.py", _HERE / "arguments.py")
        return f"{digest}-{platform.machine()}"

    def source(self) -> str:
        from .emit import emit  # imports cutlass_library, which a bundle must not need

        return emit(self.format, self.arch, self.tile, self.cluster)

    def ingredients(self) -> Mapping[str, str]:
        return nvcc.ingredients(self.source(), self.arch, _HERE, nvcc.LIBRARY_FLAGS) | {"host": platform.machine()}

    def build(self) -> Binary:
        return nvcc.compile_library(self.source(), self.arch, "mirgemm_launch", _HERE)
