"""Writing files that other processes may be reading."""

import hashlib
import os
from pathlib import Path


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def write_atomically(path: Path, content: bytes) -> None:
    """The caller holds a lock on `path`, so one temporary name will do, and a killed writer's file is overwritten."""
    partial = partial_path(path)
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
