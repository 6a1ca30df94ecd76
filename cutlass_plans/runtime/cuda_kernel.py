"""A CUDA C++ function template as a kernel: compiled, cached and bundled like any other."""

import hashlib
from collections.abc import Mapping
from ctypes import Structure
from dataclasses import dataclass, field
from pathlib import Path

from . import nvcc
from .kernel import Binary, source_digest
from .structures import layout_asserts

_TEMPLATE = """\
#include "{function}.cuh"

struct Config {{
  static constexpr int {constants};
}};
{layout}

extern "C" __global__ __launch_bounds__({threads}, {blocks})
void {name}(const __grid_constant__ mirgemm::Params params) {{ mirgemm::{function}<Config>(params); }}
"""


@dataclass(frozen=True)
class CudaKernel:
    """`function`.cuh in `folder` defines `mirgemm::function<Config>(Params)`, whose Config has these constants.

    `params` is the twin of that `Params`.
    """

    folder: Path = field(repr=False)
    function: str
    params: type[Structure] = field(repr=False)
    constants: tuple[tuple[str, int], ...]
    threads: int
    blocks: int  # that must fit on a multiprocessor
    shared_bytes: int
    arch: str

    @property
    def name(self) -> str:
        return f"{self.function}_{hashlib.sha256(repr(self).encode()).hexdigest()[:10]}"

    @property
    def interface(self) -> str:
        return source_digest(self.folder, nvcc.COMMON_HEADERS)

    def source(self) -> str:
        constants = ", ".join(f"{name} = {value:d}" for name, value in self.constants)
        layout = layout_asserts(self.params, "mirgemm::Params")
        return _TEMPLATE.format(**vars(self) | {"constants": constants, "name": self.name, "layout": layout})

    def ingredients(self) -> Mapping[str, str]:
        return nvcc.ingredients(self.source(), self.arch, self.folder)

    def build(self) -> Binary:
        return nvcc.compile_cubin(self.source(), self.arch, self.name, self.threads, self.shared_bytes, self.folder)
