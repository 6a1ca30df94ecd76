"""A bundle: a folder of binaries with a manifest, from which a process runs with no compiler (docs/bundles.md)."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..errors import PlanError
from .files import checksum, write_atomically
from .kernel import Binary, Kernel

FORMAT = 1
MANIFEST = "mirgemm-bundle.json"
_OUR_FILES = re.compile(rf"(\w+\.sm_\w+\.[0-9a-f]{{16}}\.(cubin|so)|{re.escape(MANIFEST)})(\.partial|\.lock)?")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    records: Mapping[str, Mapping[str, Any]]  # "sm_90a/name" -> file, sha256, interface, toolchain, launch

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        path = folder / MANIFEST
        try:
            content = path.read_bytes()
        except OSError as error:
            raise PlanError(f"{folder} is not a bundle: cannot read {MANIFEST} ({error.strerror})") from None
        try:
            manifest = json.loads(content)
            version, records = manifest["format"], manifest.get("kernels")
        except (ValueError, KeyError, TypeError, RecursionError):
            raise PlanError(f"{path} is damaged: it is not a manifest") from None
        if version != FORMAT:
            raise PlanError(f"{path} has format {version!r}, and this version of mirgemm reads format {FORMAT}")
        # Comparing all of the text finds any changed byte; version control may have rewritten the line ends.
        if content.decode("utf-8-sig", "replace").replace("\r\n", "\n") != _manifest_text(records):
            raise PlanError(f"{path} is damaged: it does not match its checksum")
        return cls(folder, records)

    @property
    def archs(self) -> list[str]:
        return sorted({key.partition("/")[0] for key in self.records})

    def read(self, kernel: Kernel) -> Binary:
        record = self.records.get(record_key(kernel))
        if record is None:
            if self.records and kernel.arch not in self.archs:
                raise PlanError(f"it was made for {', '.join(self.archs)}, not for {kernel.arch}")
            raise PlanError(f"{kernel.name} for {kernel.arch} is missing")
        if record["interface"] != kernel.interface:
            raise PlanError(f"{record['file']} has another kernel interface than this version of mirgemm")
        return self.read_record(record_key(kernel))

    def read_record(self, key: str) -> Binary:
        record = self.records[key]
        if not _OUR_FILES.fullmatch(record["file"]):
            raise PlanError(f"{MANIFEST} lists {record['file']!r}, which is not the name of a binary")
        try:
            image = (self.folder / record["file"]).read_bytes()
        except OSError as error:
            raise PlanError(f"{record['file']} cannot be read ({error.strerror})") from None
        if checksum(image) != record["sha256"]:
            raise PlanError(f"{record['file']} is damaged: it does not match its checksum")
        return Binary(image, **record["launch"], toolchain=record.get("toolchain", Binary.toolchain))

    def holds(self, kernel: Kernel) -> bool:
        try:
            self.read(kernel)
        except PlanError:
            return False
        return True


def record_key(kernel: Kernel) -> str:
    return f"{kernel.arch}/{kernel.name}"


def open_or_empty(folder: Path) -> Bundle:
    """The bundle to add to. One whose manifest cannot be trusted starts again."""
    try:
        return Bundle.open(folder)
    except PlanError:
        return Bundle(folder, {})


def add_to_bundle(folder: Path, binaries: Mapping[Kernel, Binary]) -> None:
    """Binaries go first and the manifest last, so the bundle is whole wherever this is interrupted."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{MANIFEST}.lock"):
            records = dict(open_or_empty(folder).records)
            for kernel, binary in binaries.items():
                sha256 = checksum(binary.image)
                file = f"{kernel.name[:160]}.{kernel.arch}.{sha256[:16]}.{'cubin' if binary.threads else 'so'}"
                write_atomically(folder / file, binary.image)
                records[record_key(kernel)] = {
                    "file": file,
                    "sha256": sha256,
                    "interface": kernel.interface,
                    "toolchain": binary.toolchain,
                    "launch": binary.launch_parameters(),
                }
            write_atomically(folder / MANIFEST, _manifest_text(records).encode())
            in_use = {MANIFEST, f"{MANIFEST}.lock", *(record["file"] for record in records.values())}
            for path in bundle_files(folder):
                if path.name not in in_use:
                    path.unlink()
    except OSError as error:
        raise PlanError(f"Cannot write the bundle {folder}: {error}. Choose a writable folder with room.") from error


def bundle_files(folder: Path) -> list[Path]:
    """The manifest, binaries, locks and leftovers, but nothing else that the folder may hold."""
    return sorted(path for path in folder.glob("*") if _OUR_FILES.fullmatch(path.name))


def rebuild_command(folder: Path, archs: Iterable[str], model: str = "MODEL", options: Iterable[str] = ()) -> str:
    targets = [word for arch in sorted(set(archs)) for word in ("--arch", arch)]
    return shlex.join(["mirgemm", "precompile", model, *options, *targets, "--out", str(folder)])


def _manifest_text(records: Any) -> str:
    sha256 = checksum(json.dumps(records, sort_keys=True).encode())
    return json.dumps({"format": FORMAT, "sha256": sha256, "kernels": records}, indent=1, sort_keys=True) + "\n"
