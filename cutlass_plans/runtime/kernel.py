"""What can be compiled, and what comes of it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Binary:
    """Machine code, and what it takes to launch it."""

    image: bytes = field(repr=False)  # a cubin, or a shared library with a C entry point
    entry: str
    threads: int
    shared_bytes: int  # dynamic shared memory
    registers: int
    spill_bytes: int
    toolchain: str = "an unknown compiler"  # such as "nvcc 13.0.88". The first bundles do not record it.
    log: str = field(default="", repr=False, compare=False)  # the compiler's; bundles leave it out

    def launch_parameters(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("image", "toolchain", "log")}


class Kernel(Protocol):
    """A frozen, hashable value that describes one binary."""

    @property
    def name(self) -> str:
        """A readable C identifier, unique to the kernel's spec. With `arch`, it is the key in a bundle."""

    @property
    def arch(self) -> str:
        """The target, such as "sm_90a"."""

    @property
    def interface(self) -> str:
        """Changes whenever an older binary of this name may no longer fit its caller. Imports no compiler."""

    def ingredients(self) -> Mapping[str, str]:
        """Everything that decides the binary, and so the cache key: never a path or a time."""

    def build(self) -> Binary:
        """Run the compiler."""


@cache
def source_digest(*paths: Path) -> str:
    """A digest of source files, and of the headers under folders, wherever they are installed."""
    digest = hashlib.sha256()
    for path in paths:
        files = sorted(file for file in path.rglob("*") if file.suffix in (".cuh", ".h")) if path.is_dir() else [path]
        for file in files:
            # Read as text, so that a checkout with CRLF line ends has the same digest.
            digest.update(f"{file.name}\0{file.read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()[:16]
