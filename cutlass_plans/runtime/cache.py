"""The cache: one file for each binary, named by a hash of all that went into it.

A file is three lines (format, checksum of all that follows, launch parameters as JSON) and then the image.
"""

import json
import os
import re
from pathlib import Path

from filelock import FileLock

from ..errors import PlanError
from .files import checksum, write_atomically
from .kernel import Binary, Kernel
from .targets import TARGETS

FORMAT = b"mirgemm cache entry 1"
_OUR_FILES = re.compile(r"\w+\.sm_\w+\.[0-9a-f]{32}\.entry(\.lock|\.partial)?")
_REMEDY = (
    "Set MIRGEMM_CACHE_DIR and TMPDIR to writable folders with room, "
    "or run from a bundle that `mirgemm precompile` made."
)


def cache_folder() -> Path:
    try:
        if chosen := os.environ.get("MIRGEMM_CACHE_DIR"):
            return Path(chosen).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mirgemm")
    except RuntimeError:
        raise PlanError(f"User {os.getuid()} has no home folder to keep compiled kernels in. {_REMEDY}") from None


def entry_path(kernel: Kernel) -> Path:
    key = checksum(json.dumps(dict(kernel.ingredients()), sort_keys=True).encode())[:32]
    return cache_folder() / f"{kernel.name[:160]}.{kernel.arch}.{key}.entry"


def read_entry(path: Path) -> Binary | None:
    """None unless the entry is there and whole."""
    try:
        version, stored_checksum, content = path.read_bytes().split(b"\n", 2)
    except (OSError, ValueError):
        return None
    if version != FORMAT or stored_checksum != checksum(content).encode():
        return None
    header, image = content.split(b"\n", 1)
    return Binary(image, **json.loads(header))


def build_entry(kernel: Kernel, path: Path) -> Binary:
    """Compile the kernel, unless another process does so first."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):  # the system releases it when its holder dies
            if binary := read_entry(path):
                return binary
            binary = kernel.build()
            if binary.shared_bytes > (limit := TARGETS[kernel.arch].shared_bytes):
                raise PlanError(
                    f"{kernel.name} needs {binary.shared_bytes} bytes of shared memory; {kernel.arch} has {limit}"
                )
            header = binary.launch_parameters() | {"toolchain": binary.toolchain, "log": binary.log}
            content = json.dumps(header).encode() + b"\n" + binary.image
            write_atomically(path, b"\n".join([FORMAT, checksum(content).encode(), content]))
            return binary
    except OSError as error:
        raise PlanError(f"Cannot compile {kernel.name} into {path.parent}: {error}. {_REMEDY}") from error


def cache_files(folder: Path) -> list[Path]:
    """Entries, locks and leftovers, but nothing else that the folder may hold."""
    return sorted(path for path in folder.glob("*.entry*") if _OUR_FILES.fullmatch(path.name))
