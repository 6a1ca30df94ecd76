"""Compile CUDA C++ with nvcc. The target is an argument, so no GPU is needed."""

import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from ..errors import PlanError
from .kernel import Binary, source_digest

COMMON_HEADERS = Path(__file__).with_name("csrc")  # every kernel may include these

FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-lineinfo", "-Xptxas=-v")
# The CUDA runtime is linked statically and hidden, so a library needs only the driver, whatever torch brought.
LIBRARY_FLAGS = ("-shared", "--no-compress", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL,-s")
_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")  # nvcc reads these itself

_USE_A_BUNDLE = "or run from a bundle that `mirgemm precompile` made on another machine"


def find_nvcc() -> Path:
    """The nvcc of NVIDIA's wheel, else that of the toolkit on PATH."""
    for wheel in metadata.distributions(name="nvidia-cuda-nvcc"):
        for file in wheel.files or ():
            if file.name == "nvcc" and (path := Path(str(file.locate()))).is_file():
                return path
    if on_path := shutil.which("nvcc"):
        return Path(on_path)
    raise PlanError(f"nvcc was not found. Install it: `pip install 'cuda-toolkit[nvcc,cccl]<13.1'`, {_USE_A_BUNDLE}.")


@cache
def nvcc_version() -> str:
    nvcc = find_nvcc()
    banner = _run([str(nvcc), "--version"], "report its version")
    version = re.search(r"V((\d+)\.\d+\.\d+)", banner)
    if not version or int(version[2]) < 13:
        raise PlanError(f"{nvcc} must be of CUDA 13 or later, but says: {banner.strip()}")
    return version[1]


def ingredients(source: str, arch: str, headers: Path, flags: Sequence[str] = ()) -> dict[str, str]:
    """All that decides what nvcc makes of `source`. `flags` are those beyond FLAGS."""
    return {
        "source": source,
        "headers": source_digest(headers, COMMON_HEADERS),
        "flags": " ".join((*FLAGS, *flags, *filter(None, map(os.environ.get, _FLAG_VARIABLES)))),
        "arch": arch,
        "nvcc": nvcc_version(),
        "cutlass": _cutlass().version,
    }


def compile_cubin(source: str, arch: str, entry: str, threads: int, shared_bytes: int, headers: Path) -> Binary:
    """A cubin whose kernel `entry` is declared extern "C"."""
    image, log = run_nvcc(source, arch, headers, ["-cubin"])
    return Binary(image, entry, threads, shared_bytes, *_registers_and_spills(log), f"nvcc {nvcc_version()}", log)


def compile_library(source: str, arch: str, entry: str, headers: Path, flags: Sequence[str] = LIBRARY_FLAGS) -> Binary:
    """A shared library whose C function `entry` launches its kernel, and so needs no launch parameters."""
    with _library_slots():
        image, log = run_nvcc(source, arch, headers, flags)
    return Binary(image, entry, 0, 0, *_registers_and_spills(log), f"nvcc {nvcc_version()}", log)


def run_nvcc(source: str, arch: str, headers: Path, flags: Sequence[str]) -> tuple[bytes, str]:
    """The file that nvcc makes of `source`, and its log."""
    nvcc = find_nvcc()
    if not shutil.which(os.environ.get("NVCC_CCBIN", "gcc")):
        raise PlanError(f"nvcc needs a C++ compiler, and found no gcc. Install g++, {_USE_A_BUNDLE}.")
    command = [
        str(nvcc),
        *FLAGS,
        *flags,
        f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}",  # -arch would compile everything twice
        f"-I{headers}",
        f"-I{COMMON_HEADERS}",
        f"-I{_cutlass().locate_file('cutlass_library/source/include')}",
        f"-L{nvcc.parents[1] / 'lib'}",  # the wheel keeps its libraries here, and its nvcc looks in lib64
        "-o=kernel.out",
        "kernel.cu",
    ]
    with tempfile.TemporaryDirectory(prefix="mirgemm-") as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        log = _run(command, f"compile for {arch}", folder)
        return Path(folder, "kernel.out").read_bytes(), log


@cache
def _library_slots() -> threading.Semaphore:
    """A stock CUTLASS kernel takes over 3 GB to compile: let them have half of the machine's memory."""
    return threading.Semaphore(max(1, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (7 << 30)))


def _run(command: list[str], task: str, folder: str | None = None) -> str:
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise PlanError(f"nvcc could not be started: {error}. Reinstall it, {_USE_A_BUNDLE}.") from error
    log = result.stdout + result.stderr
    if result.returncode:
        raise PlanError(f"{command[0]} failed to {task} (exit status {result.returncode}):\n{log[:8000]}")
    return log


def _registers_and_spills(log: str) -> tuple[int, int]:
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)), default=0)
    return registers, sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@cache
def _cutlass() -> metadata.Distribution:
    try:
        return metadata.distribution("nvidia-cutlass")
    except metadata.PackageNotFoundError:
        raise PlanError(
            f"CUTLASS was not found. Install it with `pip install nvidia-cutlass`, {_USE_A_BUNDLE}."
        ) from None
