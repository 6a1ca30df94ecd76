"""What a cache or a bundle holds, and removing it. Files that are not ours are never listed or touched."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import PlanError
from .bundle import Bundle, bundle_files
from .cache import cache_files, read_entry
from .kernel import Binary


class Item(NamedTuple):
    arch: str
    name: str
    binary: Binary | None
    fault: str | None  # why there is no binary; it names the file


def items(folder: Path) -> Iterator[Item]:
    """Every binary in the folder, read and compared with its checksum."""
    if bundle_files(folder):
        bundle = Bundle.open(folder)
        for key in bundle.records:
            arch, name = key.split("/")
            try:
                yield Item(arch, name, bundle.read_record(key), None)
            except PlanError as error:
                yield Item(arch, name, None, str(error))
    for path in cache_files(folder):
        if path.suffix == ".entry":
            name, arch, *_ = path.name.split(".")
            binary = read_entry(path)
            yield Item(arch, name, binary, None if binary else f"{path.name} is damaged, or cannot be read")


def clear(folder: Path) -> int:
    """Returns the bytes that were freed. The folder itself stays."""
    freed = 0
    for path in [*bundle_files(folder), *cache_files(folder)]:
        freed += path.lstat().st_size
        path.unlink(missing_ok=True)
    return freed
