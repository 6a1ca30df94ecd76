"""Where binaries come from: the active bundle if there is one, else the cache."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ..errors import PlanError
from .bundle import Bundle, add_to_bundle, open_or_empty, rebuild_command
from .cache import build_entry, entry_path, read_entry
from .kernel import Binary, Kernel


@dataclass(frozen=True)
class _Choice:
    folder: str | os.PathLike[str] | None
    model: str
    options: Sequence[str]


_NO_CHOICE = _Choice(None, "MODEL", ())
_choice = ContextVar("bundle", default=_NO_CHOICE)
_fetched: dict[Kernel, Binary] = {}


@contextmanager
def using_bundle(
    folder: str | os.PathLike[str] | None, model: str = "MODEL", options: Sequence[str] = ()
) -> Iterator[None]:
    """Take binaries only from the bundle in `folder`; None leaves the choice to MIRGEMM_PLANS.

    What is fetched inside stays in memory afterwards. `model` and `options` are the arguments of
    `mirgemm precompile` that an error suggests.
    """
    token = _choice.set(_Choice(folder, model, options))
    try:
        yield
    finally:
        _choice.reset(token)


def active_bundle() -> Path | None:
    folder = _choice.get().folder or os.environ.get("MIRGEMM_PLANS")
    return Path(folder).expanduser() if folder else None


def fetch(kernel: Kernel) -> Binary:
    return _fetched.get(kernel) or fetch_all([kernel])[0]


def fetch_all(kernels: Iterable[Kernel]) -> list[Binary]:
    """The kernels' binaries, in order. An active bundle must hold them all, even those already in memory."""
    kernels = list(kernels)
    if folder := active_bundle():
        _fetched.update(_from_bundle(folder, kernels))
    else:
        _fetched.update(_from_cache(kernel for kernel in kernels if kernel not in _fetched))
    return [_fetched[kernel] for kernel in kernels]


def discard(kernels: Sequence[Kernel]) -> str:
    """Forgets binaries that are wrong, and returns the commands that replace them."""
    for kernel in kernels:
        _fetched.pop(kernel, None)
    if (folder := active_bundle()) is None:
        return "mirgemm plans clear"
    choice = _choice.get()
    rebuild = rebuild_command(folder, (kernel.arch for kernel in kernels), choice.model, choice.options)
    return f"{shlex.join(['mirgemm', 'plans', 'clear', str(folder)])} && {rebuild}"


def write_bundle(kernels: Iterable[Kernel], folder: str | os.PathLike[str], jobs: int | None = None) -> list[Kernel]:
    """Add to the bundle in `folder` the kernels that it lacks or has no usable binary of, and return those."""
    folder = Path(folder).expanduser()
    bundle = open_or_empty(folder)
    missing = [kernel for kernel in dict.fromkeys(kernels) if not bundle.holds(kernel)]
    if missing:
        add_to_bundle(folder, {})  # a folder that cannot be written should fail before minutes of compiling
        add_to_bundle(folder, _from_cache(missing, jobs))
    return missing


def check_bundle(
    folder: str | os.PathLike[str], kernels: Iterable[Kernel], model: str = "MODEL", options: Sequence[str] = ()
) -> None:
    """Raises the PlanError that running these kernels from the bundle would."""
    with using_bundle(folder, model, options):
        _from_bundle(Path(folder).expanduser(), list(kernels))


def _from_bundle(folder: Path, kernels: Sequence[Kernel]) -> dict[Kernel, Binary]:
    try:
        bundle = Bundle.open(folder)
        return {kernel: bundle.read(kernel) for kernel in dict.fromkeys(kernels)}
    except PlanError as error:
        choice = _choice.get()
        command = rebuild_command(folder, (kernel.arch for kernel in kernels), choice.model, choice.options)
        raise PlanError(f"Cannot use the bundle {folder}: {error}. Rebuild it with: {command}") from None


def _from_cache(kernels: Iterable[Kernel], jobs: int | None = None) -> dict[Kernel, Binary]:
    paths = {kernel: entry_path(kernel) for kernel in dict.fromkeys(kernels)}
    binaries = {kernel: binary for kernel, path in paths.items() if (binary := read_entry(path))}
    missing = [kernel for kernel in paths if kernel not in binaries]
    if not missing:
        return binaries
    pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
    try:
        builds = {pool.submit(build_entry, kernel, paths[kernel]): kernel for kernel in missing}
        for build in tqdm(as_completed(builds), "Compiling kernels", len(builds), unit="kernel", leave=False):
            binaries[builds[build]] = build.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return binaries
